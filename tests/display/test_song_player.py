"""A song's player: the HTML file, and its behavior in an offline browser."""

import base64
import io
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from browser_helpers import (
    REQUIRES_CHROMIUM,
    SAMPLE_RATE,
    generate_noise,
    open_page,
    read_output,
)
from helpers import create_steady_analysis, generate_tone, write_wav
from playwright.sync_api import expect
from scipy import signal

import sepmelody
from sepmelody.cli import main
from sepmelody.display.player import AUDIO_CHUNK_PREFIX, AudioChunkEncoder
from sepmelody.errors import OutputError
from sepmelody.io.stream import AudioStream, Tags
from sepmelody.outputs.staging import stage_outputs
from sepmelody.outputs.writers import SeparationWriter
from sepmelody.separation.result import Separation
from sepmelody.settings import ScoreSettings
from sepmelody.transcription.lyrics.words import Syllable, Word
from sepmelody.transcription.result import Transcription
from sepmelody.types import Audio, Note

MARKUP_TEXT = "</title></script></template>\"'><img src=x onerror=alert(1)>&amp;"
DURATION_S, TONE_START_S = 64, 40
# Both stems are this signal: the vocals on the left channel, the accompaniment on the right.
SIGNAL = np.concatenate(
    [
        generate_noise(TONE_START_S),
        generate_tone(DURATION_S - TONE_START_S, SAMPLE_RATE, frequency_hz=233)[0],
    ]
)
NOTES = [Note(beat / 2, beat / 2 + 0.45, 60 + beat % 5) for beat in range(4, 2 * DURATION_S - 2)]


def read_audio_chunks(path):
    return [
        line for line in path.read_text("utf-8").splitlines() if line.startswith(AUDIO_CHUNK_PREFIX)
    ]


@pytest.mark.parametrize(("duration_s", "block_length"), [(0.01, 7), (10, 999), (20.3, 10**6)])
def test_chunks_reconstruct_signal_for_any_block_length(duration_s, block_length):
    samples, encoder = 4 * generate_tone(duration_s, 44_100), AudioChunkEncoder(0, 44_100)
    parts = np.split(samples, range(block_length, samples.shape[1], block_length), 1)
    lines = [*(line for part in parts for line in encoder.encode(part)), *encoder.flush()]
    decoded = []
    for line in lines:
        peak, data = re.search(r'data-peak="(.*?)" value="(.*?)"', line).groups()
        decoded.append(float(peak) * soundfile.read(io.BytesIO(base64.b64decode(data)))[0])
    joined = np.concatenate([chunk[11_025:-11_025] for chunk in decoded])
    assert joined.shape == samples[0].shape and np.std(joined - samples[0]) < 0.1 * samples.std()


def test_player_rejects_long_song_before_encoding(tmp_path):
    stream = AudioStream("long.wav", SAMPLE_RATE, 1, [], expected_duration_s=4 * 3600)
    with pytest.raises(OutputError, match="3 hours"), stage_outputs(tmp_path) as staging:
        SeparationWriter(staging, stream, Tags(), player=True)


def test_player_is_updated_or_deleted_with_its_directory(song, tmp_path):
    path = write_wav(tmp_path / "song.wav", song.mixture.numpy()[:, :32_000])
    page = tmp_path / "out" / "song" / "player.html"

    def run_command(command, *options):
        assert (
            main([command, str(path), "-o", str(tmp_path / "out"), "--device=cpu", *options]) == 0
        )

    run_command("separate", "--preset=network", "--player")
    audio_chunks = read_audio_chunks(page)
    assert len(audio_chunks) == 2 and "<template" not in page.read_text("utf-8")
    run_command("transcribe", "--preset=network")
    assert read_audio_chunks(page) == audio_chunks and "<template" in page.read_text("utf-8")
    sepmelody.engrave(page.parent, title="Another name")
    assert read_audio_chunks(page) == audio_chunks and "<title>Another name" in page.read_text(
        "utf-8"
    )
    assert not (page.parent / "kept").exists()
    run_command("transcribe", "--preset=classic", "--stems")
    assert not page.exists()
    run_command("transcribe", "--preset=network", "--player")
    assert read_audio_chunks(page) == audio_chunks


@pytest.fixture(scope="module")
def transcription():
    texts = [MARKUP_TEXT if index == 1 else f"w{index}" for index in range(len(NOTES))]
    words = [
        Word(onset_s, offset_s, text, (Syllable(text, onset_s, offset_s),), index // 8)
        for index, (text, (onset_s, offset_s, _)) in enumerate(zip(texts, NOTES, strict=True))
    ]
    analysis = replace(create_steady_analysis(NOTES, DURATION_S), words=words)
    stems = [
        Audio(torch.tensor(np.float32(np.outer(pan, SIGNAL))), SAMPLE_RATE) for pan in np.eye(2)
    ]
    separation = Separation(*stems, analysis.melody, [], None, None, [], None)
    return Transcription(analysis, ScoreSettings(title=MARKUP_TEXT, artist=MARKUP_TEXT), separation)


@pytest.fixture(scope="module")
def player_path(transcription, tmp_path_factory):
    directory = tmp_path_factory.mktemp("player")
    transcription.save(directory / "first", player=True)
    return shutil.move(directory / "first", directory / "a #1 é%20") / "player.html"


@pytest.fixture
def page(browser, player_path):
    with open_page(browser, player_path, reduced_motion="reduce") as page:
        yield page


def get_position(page):
    return float(page.get_by_label("Position").input_value())


def locate_windows(output):
    """Return each channel's position in the song for the unambiguous 0.05 s windows of output."""
    noise, positions = SIGNAL[: TONE_START_S * SAMPLE_RATE], []
    window_count = output.shape[1] // 400
    for window in np.split(output[:, : window_count * 400], window_count, 1):
        correlations = [signal.correlate(noise, x, "valid") / (x @ x + 0.1) for x in window]
        if min(correlation.max() for correlation in correlations) > 0.8:
            positions.append([correlation.argmax() / SAMPLE_RATE for correlation in correlations])
    return np.array(positions)


@REQUIRES_CHROMIUM
def test_stems_stay_synchronized_after_seek_and_loop(page):
    page.get_by_role("button", name="Play").click()
    page.evaluate("waitForPlayback(0.3)")
    page.get_by_label("Position").fill("29.6")  # the loop crosses from one chunk to the next
    page.evaluate("""() => {
      const { position, play, loopStart, loopEnd } = document.forms[0].elements;
      play.click();
      for (const [seconds, button] of [[29.6, loopStart], [30.3, loopEnd]]) {
        position.value = seconds;
        button.click();
      }
      play.click();
    }""")
    page.evaluate("waitForPlayback(2)")
    vocals, accompaniment = locate_windows(read_output(page)[:, -round(1.8 * SAMPLE_RATE) :]).T
    assert np.abs(vocals - accompaniment).max() < 0.001
    assert 29.59 < vocals.min() < 29.7 and 30.15 < vocals.max() < 30.3
    assert (np.diff(vocals) < -0.4).sum() >= 2


@REQUIRES_CHROMIUM
def test_keyboard_changes_speed_at_constant_pitch_and_solos_stem(page):
    page.get_by_label("Position").fill("45")
    for key in ["-"] * 5 + [" "]:
        page.keyboard.press(key)
    page.evaluate("waitForPlayback(0.8)")
    left, right = read_output(page)[:, -SAMPLE_RATE // 2 :]
    spectrum = np.abs(np.fft.rfft(left * np.hanning(len(left)), SAMPLE_RATE)) ** 2
    assert spectrum.argmax() == 233 and spectrum[225:242].sum() > 0.95 * spectrum.sum()
    assert np.std(left - right) < 0.1 * left.std()
    speed = page.evaluate("""async () => {
      const samplePosition = () => new Promise((resolve) => requestAnimationFrame(() =>
        resolve([document.forms[0].elements.position.valueAsNumber, getCurrentTime()])));
      const first = await samplePosition();
      await waitForPlayback(0.8);
      const last = await samplePosition();
      return (last[0] - first[0]) / (last[1] - first[1]);
    }""")
    assert 0.35 < speed < 0.65

    page.keyboard.press("2")
    page.get_by_role("slider", name="Accompaniment").fill("0.5")
    page.evaluate("waitForPlayback(0.4)")
    vocals, accompaniment = np.abs(read_output(page)[:, -SAMPLE_RATE // 5 :]).max(1)
    assert vocals < 0.01 and accompaniment == pytest.approx(0.2, abs=0.03)


@REQUIRES_CHROMIUM
def test_markup_is_escaped_and_cursors_follow_position(page, transcription):
    assert page.title() == MARKUP_TEXT and page.locator("script, img").count() == 1
    expect(page.locator(".words span").nth(1)).to_have_text(MARKUP_TEXT)

    page.get_by_role("img", name="Melody").click(position={"x": 408, "y": 40})
    assert get_position(page) == pytest.approx(10.2, abs=0.05)
    for _ in range(9):
        page.keyboard.press("ArrowRight")
    index = next(index for index, note in enumerate(NOTES) if note.onset_s == 55)
    expect(page.locator(".words span.current")).to_have_text(f"w{index}")
    expect(page.locator("main .current")).to_have_id(transcription.cues[index].id)
    for selector in (".cursor", ".playhead", ".words span.current"):
        expect(page.locator(selector)).to_be_in_viewport()
    cursor, header = (page.locator(name).bounding_box() for name in (".cursor", "header"))
    assert page.evaluate("scrollY") > 0 and cursor["y"] > header["y"] + header["height"]

    page.locator(f"[id='{transcription.cues[index - 1].id}'] .notehead").click(force=True)
    assert get_position(page) == 54.5
    plot_box = page.locator(".melody").bounding_box()
    page.mouse.move(plot_box["x"] + 240, plot_box["y"] + 30)
    page.mouse.down()
    page.mouse.move(plot_box["x"] + 160, plot_box["y"] + 30)
    page.mouse.up()
    assert page.locator(".loop-region").bounding_box()["width"] == pytest.approx(80, abs=1)
    page.get_by_label("First bar").fill("3")
    page.get_by_label("Last bar").fill("4")
    page.keyboard.press("Enter")
    expect(page.locator("[name=span]")).to_have_text("0:04.0 to 0:08.0")
    expect(page.get_by_label("Loop", exact=True)).to_be_checked()

    page.get_by_label("Position").fill(str(DURATION_S - 0.1))  # clears the loop
    page.get_by_role("button", name="Play").click()
    expect(page.locator("[name=clock]")).to_have_text("0:00.0", timeout=60_000)


@REQUIRES_CHROMIUM
def test_layout_fits_phone_viewport(browser, player_path):
    phone = {"viewport": {"width": 340, "height": 660}, "is_mobile": True, "has_touch": True}
    with open_page(browser, player_path, reduced_motion="reduce", **phone) as page:
        page.get_by_role("img", name="Melody").tap(position={"x": 200, "y": 40})
        assert get_position(page) == pytest.approx(5, abs=0.05)
        page.get_by_label("Position").fill("50")
        assert page.evaluate("document.documentElement.scrollWidth") == 340
        assert page.locator("main .current .notehead").bounding_box()["width"] > 5
        expect(page.locator(".cursor")).to_be_in_viewport(ratio=1)
        page.get_by_role("button", name="Play").tap()  # fails if another element covers it
        expect(page.get_by_role("button", name="Pause")).to_be_in_viewport()
