"""`search --listen`, through PortAudio and a PulseAudio server that the tests start."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import numpy as np
import pytest
import soundfile
from helpers import wait_until, write_midi, write_wav

import sepmelody
from sepmelody.cli import main
from sepmelody.datasets.search import synthesize_hum
from sepmelody.errors import FormatError, MicrophoneError
from sepmelody.retrieval.alignment import DECISIVE_MARGIN, ConfidenceModel
from sepmelody.retrieval.live_query import BLOCK_S, START_TIMEOUT_S, QueryRecording, search_live
from sepmelody.synth.notes import generate_melody
from sepmelody.synth.oscillator import SAMPLE_RATE

REQUIRES_PULSEAUDIO = pytest.mark.skipif(
    not (shutil.which("pulseaudio") or os.environ.get("SEPMELODY_NEEDS_PULSE")),
    reason="requires PulseAudio, the ALSA plug-ins and PortAudio: see .ci/run",
)


def generate_notes(seed):
    return generate_melody(60, 62, 0.5, np.random.default_rng(seed))


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    root = tmp_path_factory.mktemp("live_query")
    for seed in range(4):
        notes = [(2 * onset, 2 * offset, midi) for onset, offset, midi in generate_notes(seed)]
        write_midi(root / f"{seed}.mid", [(0, notes)])  # in beats, at 120 bpm
    index = sepmelody.SongIndex(root / "index")
    index.add(root)
    index.prepare()
    return index


@pytest.fixture(scope="module")
def hum():
    """Seconds 20 to 38 of 2.mid."""
    notes = [note for note in generate_notes(2) if 20 <= note.onset_s < 38]
    return synthesize_hum(notes, np.random.default_rng(1), seconds=60).numpy()[0]


@pytest.fixture(autouse=True)
def alsa_config(tmp_path, monkeypatch):
    """Hide the host's audio devices and servers. Tests declare devices in the returned file."""
    path = tmp_path / "alsa.conf"
    path.write_text("")
    monkeypatch.setenv("ALSA_CONFIG_PATH", str(path))
    monkeypatch.setenv("PULSE_SERVER", f"unix:{tmp_path}/none")
    monkeypatch.setenv("JACK_DEFAULT_SERVER", f"none-{os.getpid()}")
    monkeypatch.setenv("JACK_NO_START_SERVER", "1")
    return path


@pytest.fixture
def loopback(alsa_config, monkeypatch):
    """Route playback to the default input device, through a PulseAudio null sink."""
    with TemporaryDirectory() as directory:  # tmp_path may exceed the length limit of a socket path
        socket_path = Path(directory, "socket")
        for name in ("HOME", "XDG_CONFIG_HOME", "PULSE_RUNTIME_PATH", "PULSE_STATE_PATH"):
            monkeypatch.setenv(name, directory)
        monkeypatch.setenv("PULSE_SERVER", f"unix:{socket_path}")
        for name in ("SESSION", "SYSTEM"):
            monkeypatch.setenv(f"DBUS_{name}_BUS_ADDRESS", f"unix:path={directory}/none")
        alsa_config.write_text('pcm.default { type pulse device "loopback.monitor" }')
        flags = "-n --exit-idle-time=-1 --use-pid-file=no --high-priority=no --realtime=no".split()
        flags += ["-L", "module-null-sink sink_name=loopback norewinds=1"]
        flags += ["-L", f"module-native-protocol-unix socket={socket_path} auth-anonymous=1"]
        with start_process(["pulseaudio", *flags], stderr=subprocess.DEVNULL):
            wait_until(socket_path.exists)
            yield


@contextmanager
def start_process(command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def start_search(index, *options, cwd):
    command = [sys.executable, "-m", "sepmelody", "search", index.path, "--listen", *options]
    return start_process(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def count_recording_streams():
    process = subprocess.run(["pactl", "list", "short", "source-outputs"], capture_output=True)
    return len(process.stdout.splitlines())


@REQUIRES_PULSEAUDIO
def test_live_query_retrieves_song_and_position(index, hum, loopback, tmp_path):
    hum_path, cwd = write_wav(tmp_path / "hum.wav", hum, SAMPLE_RATE), tmp_path / "cwd"
    cwd.mkdir()
    with start_search(index, "--json", "--save", "query.flac", cwd=cwd) as process:
        assert "Listening" in process.stderr.readline()
        with start_process(["paplay", hum_path]):
            stdout, stderr = process.communicate()
    result = json.loads(stdout)
    assert (process.returncode, result["convincing"]) == (0, True)
    assert Path(result["matches"][0]["path"]).name == "2.mid"
    assert result["matches"][0]["start_s"] == pytest.approx(20, abs=1)
    assert " 4.0 s  [" in stderr and "[###" in stderr and " dB" in stderr
    assert [path.name for path in cwd.iterdir()] == ["query.flac"]
    assert soundfile.info(cwd / "query.flac").duration >= 5
    assert index.search(cwd / "query.flac")[0].path.name == "2.mid"


@REQUIRES_PULSEAUDIO
def test_sigterm_releases_microphone_and_writes_no_file(index, loopback, tmp_path):
    original_files = sorted(tmp_path.iterdir())
    with start_search(index, cwd=tmp_path) as process:
        assert "Listening" in process.stderr.readline() and count_recording_streams() == 1
        process.send_signal(signal.SIGTERM)
        assert (process.communicate()[0], process.returncode) == ("", 130)
    wait_until(lambda: count_recording_streams() == 0, 10)
    assert sorted(tmp_path.iterdir()) == original_files


@REQUIRES_PULSEAUDIO
@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("pcm.default { type pulse }", [], "No microphone was found. Plug"),
        ("", [], "No microphone was found"),  # PortAudio 19.6 aborts on this
        ("pcm.default { type null }", ["--microphone", "USB"], "takes: 0: default"),
        ("pcm.default { type null }", ["--microphone", "7"], "Cannot open the microphone '7'"),
        (
            'pcm.default { type file slave.pcm { type null } file "/dev/null" infile "/dev/zero" }',
            ["--microphone", "DEF"],
            "'default' is silent",
        ),
    ],
)
def test_missing_or_silent_microphone_is_reported(
    index, alsa_config, capsys, config, options, message
):
    alsa_config.write_text(config)
    assert main(["search", str(index.path), "--listen", *options]) == 1
    captured = capsys.readouterr()
    assert message in captured.err and not captured.out


@pytest.mark.parametrize(
    ("error", "package"), [("ImportError", "sepmelody[listen]"), ("OSError", "libportaudio2")]
)
def test_missing_dependency_error_names_package(
    index, tmp_path, monkeypatch, capsys, error, package
):
    (tmp_path / "sounddevice.py").write_text(f"raise {error}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert main(["search", str(index.path), "--listen"]) == 1
    assert package in capsys.readouterr().err


def test_missing_index_is_rejected_before_recording(tmp_path, capsys):
    assert main(["search", str(tmp_path / "missing"), "--listen"]) == 1
    assert "no such index" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", ["", "a.wav --listen", "a.wav --save b.wav", "--listen --save b", "--listen --top 0"]
)
def test_invalid_options_are_rejected_before_recording(index, options):
    with pytest.raises(SystemExit, match="2"):
        main(["search", str(index.path), *options.split()])


def test_query_argument_may_follow_an_option(index):
    assert main(["search", str(index.path), "--top", "1", str(index.path.with_name("1.mid"))]) == 0


def mix_with_noise(*parts):
    """Concatenate signals and rests (in seconds), and add white noise, mains hum and DC."""
    signals = [np.zeros(round(part * SAMPLE_RATE)) if np.isscalar(part) else part for part in parts]
    samples = np.concatenate(signals)
    times = np.arange(len(samples)) / SAMPLE_RATE
    mains_hum = sum(np.sin(2 * np.pi * frequency_hz * times) for frequency_hz in (100, 200, 300))
    noise = np.random.default_rng(0).normal(size=len(samples))
    return (samples + 0.01 * mains_hum + 0.01 * noise + 0.1).astype(np.float32)[None]


def split_blocks(samples):
    block_length = round(BLOCK_S * SAMPLE_RATE)
    return np.split(samples, range(block_length, samples.shape[1], block_length), 1)[:-1]


def test_endpoint_detection_ignores_short_pauses_and_short_sounds(hum):
    phrase = hum[: 3 * SAMPLE_RATE]
    cases = [  # the input, and the expected query start, query end and recording duration
        ((phrase, 9), (0, 3, 5.5)),
        ((4, phrase, 1.5, phrase, 9), (4, 11.5, 14)),
        ((phrase[: SAMPLE_RATE // 2], 4, phrase, 9), (4.5, 7.5, 10)),
        ((2, *[phrase] * 8), (2, 18, 18)),
        ((20,), (0, 0, START_TIMEOUT_S)),
    ]
    for parts, expected in cases:
        recording, blocks = QueryRecording(SAMPLE_RATE), iter(split_blocks(mix_with_noise(*parts)))
        while not recording.is_complete:
            recording.add_block(next(blocks))
        actual = recording.start_s, recording.end_s, recording.duration_s
        assert actual == pytest.approx(expected, abs=0.3)
        assert not recording.is_silent


class FakeMicrophone:
    """Yields `samples` without delay, but blocks after 5.5 s until `resume` is set."""

    name, sample_rate = "fake", SAMPLE_RATE

    def __init__(self, samples):
        self.samples, self.resume, self.is_stopped, self.position_s = samples, Event(), False, 0

    def read_blocks(self, block_length):
        for block in split_blocks(self.samples):
            if self.position_s > 5.5:
                self.resume.wait()
            if self.is_stopped:
                return
            self.position_s += BLOCK_S
            yield block

    def stop(self):
        self.is_stopped = True
        self.resume.set()


@pytest.mark.parametrize(("margin", "expected_s"), [(0.01, 8), (1.0, 5.3)])
def test_only_decisive_match_stops_recording_early(index, hum, monkeypatch, margin, expected_s):
    microphone = FakeMicrophone(mix_with_noise(hum[: 8 * SAMPLE_RATE], 4))

    def compute_margin(*_):
        if microphone.position_s and margin < DECISIVE_MARGIN:
            microphone.resume.set()
        return margin

    monkeypatch.setattr(ConfidenceModel, "compute_margin", compute_margin)
    monkeypatch.setattr(index, "prepare", lambda: None)
    matches, samples = search_live(microphone, lambda: index)
    assert matches.convincing and matches[0].path.name == "2.mid" and microphone.is_stopped
    assert samples.shape[1] / SAMPLE_RATE == pytest.approx(expected_s, abs=0.4)


def test_index_or_microphone_failure_stops_recording(index, hum, tmp_path):
    microphone = FakeMicrophone(mix_with_noise(hum))
    with pytest.raises(FormatError):
        search_live(microphone, lambda: sepmelody.SongIndex(tmp_path / "missing"))
    assert microphone.is_stopped
    with pytest.raises(MicrophoneError, match="unplugged"):
        search_live(FakeMicrophone(mix_with_noise(1)), lambda: index)
