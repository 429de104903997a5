"""An offline Chromium that captures the audio output of its pages."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from scipy import signal

REQUIRES_CHROMIUM = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
SAMPLE_RATE = 8000
FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update"
# Records the last four seconds of each output channel.
CAPTURE_SCRIPT = f"""
const NativeContext = AudioContext, nativeConnect = AudioNode.prototype.connect;
let context, splitter, analysers;
window.AudioContext = class extends NativeContext {{
  constructor() {{
    super({{sampleRate: {SAMPLE_RATE}}});
    context = this;
    splitter = new ChannelSplitterNode(this, {{numberOfOutputs: 2}});
    analysers = [0, 1].map(() => new AnalyserNode(this, {{fftSize: 32768}}));
    analysers.forEach((analyser, channel) => splitter.connect(analyser, channel));
  }}
}};
AudioNode.prototype.connect = function (destination, ...rest) {{
  if (destination instanceof AudioDestinationNode) nativeConnect.call(this, splitter);
  return nativeConnect.call(this, destination, ...rest);
}};
const readChannels = () => analysers.map((analyser) => {{
  const samples = new Float32Array(analyser.fftSize);
  analyser.getFloatTimeDomainData(samples);
  return samples;
}});
const sleep = () => new Promise((resolve) => setTimeout(resolve, 20));
window.getCurrentTime = () => context.currentTime;
window.waitForPlayback = async (seconds) => {{
  const isAudible = (samples) => samples.slice(-400).some((x) => Math.abs(x) > 1e-3);
  for (let attempt = 0; !readChannels().some(isAudible); attempt++) {{
    if (attempt > 1000) throw new Error("The page's audio output is silent.");
    await sleep();
  }}
  const end = context.currentTime + seconds;
  while (context.currentTime < end) await sleep();
}};
window.readOutput = async () => {{
  await context.suspend();
  const json = JSON.stringify(readChannels().map((samples) => [...samples]));
  await context.resume();
  return json;
}};
"""


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=FLAGS.split())


@contextmanager
def open_page(browser, path, **options):
    """Yield a page. On exit, assert that it raised no error and requested no other file."""
    page, errors, urls = browser.new_page(offline=True, **options), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url[:99]))
    page.add_init_script(CAPTURE_SCRIPT)
    page.goto(path.as_uri())
    yield page
    page.close()
    assert not errors
    assert [url for url in urls if not url.startswith("data:")] == [path.as_uri()[:99]]


def read_output(page):
    """Return the last four seconds of the page's audio output as (2, samples)."""
    return np.array(json.loads(page.evaluate("readOutput()")))


def generate_noise(duration_s):
    """Return low-pass noise, whose position can be found by correlation after MP3 encoding."""
    white = np.random.default_rng(0).normal(0, 0.1, duration_s * SAMPLE_RATE)
    return signal.sosfilt(signal.butter(6, 2000, fs=SAMPLE_RATE, output="sos"), white)
