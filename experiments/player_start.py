"""Measure the time from opening a song's player in Chromium to the start of playback.

usage: python experiments/player_start.py separated/song/player.html
"""

import shutil
import sys
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, sync_playwright

START_PLAYBACK_JS = """async () => {
  const { play, position } = document.forms[0].elements;
  play.click();
  while (position.valueAsNumber === 0) await new Promise((resolve) => setTimeout(resolve, 10));
}"""


def measure_startup(browser: Browser, path: Path) -> tuple[float, float]:
    """Return the wall time and the total CPU time of the browser's processes, in seconds."""
    page, session = browser.new_page(offline=True), browser.new_browser_cdp_session()

    def read_clocks() -> tuple[float, float]:
        processes = session.send("SystemInfo.getProcessInfo")["processInfo"]
        return time.perf_counter(), sum(process["cpuTime"] for process in processes)

    time.sleep(5)  # excludes the browser's own initialization from the measurement
    start_wall_s, start_cpu_s = read_clocks()
    page.goto(path.resolve().as_uri())
    page.evaluate(START_PLAYBACK_JS)
    end_wall_s, end_cpu_s = read_clocks()
    page.close()
    return end_wall_s - start_wall_s, end_cpu_s - start_cpu_s


if __name__ == "__main__":
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )
        measurements = [measure_startup(chromium, Path(sys.argv[1])) for _ in range(5)]
    wall_s, cpu_s = map(median, zip(*measurements, strict=True))
    print(f"wall time {wall_s:.2f} s, CPU time {cpu_s:.2f} s")
