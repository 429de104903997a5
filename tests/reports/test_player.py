"""The HTML page, in an offline browser."""

import shutil

import numpy as np
import pytest
from browser_helpers import (
    CAPTURE_SCRIPT,
    REQUIRES_CHROMIUM,
    SAMPLE_RATE,
    generate_noise,
    open_page,
    read_output,
)
from helpers import write_wav
from playwright.sync_api import expect
from scipy import signal

from sepmelody.reports.report import report

pytestmark = REQUIRES_CHROMIUM
WINDOW_LENGTH = 1600
SWITCH_SCRIPT = """async () => {
  await waitForPlayback(0.5);
  document.querySelectorAll("input[type=radio]")[1].click();
  await waitForPlayback(0.5);
}"""


@pytest.fixture
def vocals():
    return generate_noise(6)


@pytest.fixture
def page_path(make_rows, markup_label, vocals, tmp_path):
    """The estimate is the negated reference, so the output's polarity identifies the source."""
    for name, sign in (("reference", 1), ("stems", -1)):
        write_wav(tmp_path / name / "vocals.wav", [sign * vocals], SAMPLE_RATE)
        write_wav(tmp_path / name / "accompaniment.wav", [vocals[::-1]], SAMPLE_RATE)
    directories = {name: str(tmp_path / name) for name in ("reference", "stems")}
    rows = make_rows({markup_label: [1]}, track=markup_label, dataset=markup_label, **directories)
    report(rows, title=markup_label, exports=[tmp_path / "page.html"])
    for directory in directories.values():
        shutil.rmtree(directory)
    return tmp_path / "page.html"


@pytest.fixture
def page(browser, page_path):
    with open_page(browser, page_path) as page:
        yield page


def test_page_escapes_labels_and_switches_without_offset(page, markup_label, vocals):
    assert page.title() == markup_label and page.locator("script").count() == 1
    assert page.evaluate("document.images[0].naturalWidth") > 0
    names = ["Reference", f"{markup_label} (1.00)", "Reference", markup_label, "Mixture"]
    expect(page.locator("label")).to_have_text(names)

    page.get_by_role("slider").fill("2")
    page.get_by_role("button", name="Play").click()
    expect(page.get_by_role("button")).to_have_text("Pause", timeout=60_000)
    page.evaluate(SWITCH_SCRIPT)
    output = read_output(page)[0]
    output = output[np.flatnonzero(np.abs(output) > 1e-3)[0] :]
    early, late = (
        signal.correlate(np.tile(vocals, 2), window, "valid")[: len(vocals)] / (window @ window)
        for window in (output[:WINDOW_LENGTH], output[-WINDOW_LENGTH:])
    )
    assert early.max() > 0.9 and late.min() < -0.9  # the reference, and then the estimate
    assert early.argmax() >= 2 * SAMPLE_RATE - 10
    assert (late.argmin() - early.argmax()) % len(vocals) == len(output) - WINDOW_LENGTH

    page.get_by_role("button", name="Pause").click()
    assert float(page.get_by_role("slider").input_value()) > 2.9


def test_page_fits_320_pixels(page):
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.get_by_role("slider").bounding_box()["width"] > 200


def test_selected_version_plays_after_back_navigation(browser, page_path, vocals):
    page = browser.new_page(offline=True)  # open_page allows only one request
    page.add_init_script(CAPTURE_SCRIPT)
    page.goto(page_path.as_uri())
    page.get_by_role("radio").nth(1).check()
    page.goto("about:blank")
    page.go_back()
    page.get_by_role("button", name="Play").click()
    page.evaluate("waitForPlayback(0.5)")
    window = read_output(page)[0][-WINDOW_LENGTH:]
    correlation = signal.correlate(np.tile(vocals, 2), window, "valid") / (window @ window)
    expected_sign = -1 if page.get_by_role("radio").nth(1).is_checked() else 1
    assert (expected_sign * correlation).max() > 0.9
