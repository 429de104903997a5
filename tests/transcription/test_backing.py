"""The pitch, duration and timing of backing tracks."""

import tracemalloc

import numpy as np
import pytest
import soundfile
from helpers import write_wav

import sepmelody
from sepmelody.cli import main
from sepmelody.dsp.time_stretch import TimeStretcher
from sepmelody.errors import SettingsError

SAMPLE_RATE = 8000
CHORD_HZ = np.array([82.4, 164.8, 207.7, 246.9, 659.3])
VOCALS_HZ = 1000


def generate_sines(frequencies_hz, duration_s):
    times = np.arange(duration_s * SAMPLE_RATE) / SAMPLE_RATE
    return np.sin(2 * np.pi * np.outer(frequencies_hz, times)).sum(0) / 10


def stretch_audio(samples, semitones, speed, block_length=30_011):
    stretcher = TimeStretcher(len(samples), SAMPLE_RATE, semitones, speed)
    boundaries = range(block_length, samples.shape[-1], block_length)
    blocks = np.split(samples.astype(np.float32), boundaries, -1)
    return np.concatenate([*map(stretcher.process, blocks), stretcher.flush()], -1)


def measure_peak(signal, expected_hz):
    """Return the deviation in cents and the amplitude of the peak near ``expected_hz``."""
    spectrum = np.abs(np.fft.rfft(signal * np.hanning(len(signal)), 1 << 18)) * 4 / len(signal)
    cents = 1200 * np.log2(np.fft.rfftfreq(1 << 18, 1 / SAMPLE_RATE)[1:] / expected_hz)
    index = np.where(np.abs(cents) < 100, spectrum[1:], 0).argmax()
    return cents[index], spectrum[1:][index]


@pytest.mark.parametrize(("semitones", "speed"), [(3, 1), (-5, 0.75), (0, 0.5), (7, 1.5), (-7, 1)])
def test_stretcher_shifts_every_partial(semitones, speed):
    output = stretch_audio(generate_sines(CHORD_HZ, 4)[None], semitones, speed)[0]
    assert len(output) == round(4 * SAMPLE_RATE / speed)
    peaks = [measure_peak(output, hz * 2 ** (semitones / 12)) for hz in CHORD_HZ]
    cents, amplitudes = np.array(peaks).T
    assert cents == pytest.approx(0, abs=3)
    assert amplitudes == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize(("semitones", "speed"), [(3, 1), (-4, 0.8), (2, 1.3)])
def test_stretcher_preserves_transient_timing_and_channel(semitones, speed):
    onsets_s, drums = np.arange(0.25, 60, 0.61), np.zeros((3, 60 * SAMPLE_RATE))
    burst = np.random.default_rng(0).normal(size=81) * np.hanning(81)
    for center in (onsets_s * SAMPLE_RATE).round().astype(int):
        drums[1, center - 40 : center + 41] = burst
    power = stretch_audio(drums, semitones, speed) ** 2
    lags = np.arange(-SAMPLE_RATE // 5, SAMPLE_RATE // 5)
    windows = power[1][(onsets_s / speed * SAMPLE_RATE).round().astype(int)[1:-1, None] + lags]
    assert windows @ lags / windows.sum(1) / SAMPLE_RATE == pytest.approx(0, abs=0.005)
    assert power[[0, 2]].sum() < 1e-6 * power[1].sum()


def test_stretcher_is_continuous_at_block_boundaries():
    output = stretch_audio(generate_sines(CHORD_HZ, 65)[None], 3, 1)[0]
    frames = np.lib.stride_tricks.sliding_window_view(output[SAMPLE_RATE:-SAMPLE_RATE], 512)[::128]
    power = np.abs(np.fft.rfft(frames * np.hanning(512))) ** 2
    assert power.sum(1).min() > 0.45 * power.sum(1).mean()
    assert (power[:, 100:].sum(1) / power.sum(1)).max() < 1e-3  # above the highest partial


@pytest.mark.parametrize("sample_count", [1, 100, 5000])
def test_stretcher_scales_length_of_short_input(sample_count):
    assert stretch_audio(np.ones((2, sample_count)), 2, 0.5).shape == (2, 2 * sample_count)


def test_stretcher_memory_is_independent_of_duration():
    def measure_peak_memory(duration_s):
        stretcher = TimeStretcher(1, SAMPLE_RATE, 3, 0.8)
        block = np.zeros((1, SAMPLE_RATE), np.float32)
        tracemalloc.start()
        for _ in range(duration_s):
            stretcher.process(block)
        stretcher.flush()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(150) < 1.2 * measure_peak_memory(50)


@pytest.fixture
def song_path(tmp_path):
    """A mixture, with its exact stems in the sibling directory ``stems``."""
    stems = {"vocals": generate_sines([VOCALS_HZ], 3), "accompaniment": generate_sines(CHORD_HZ, 3)}
    for name, signal in stems.items():
        write_wav(tmp_path / "stems" / "song" / f"{name}.wav", np.stack([signal] * 2), SAMPLE_RATE)
    return write_wav(tmp_path / "song.wav", np.stack([sum(stems.values())] * 2), SAMPLE_RATE)


def test_commands_keep_backing_track_in_score_key(song_path, tmp_path, capsys):
    directory = tmp_path / "out" / "song"

    def measure_backing(semitones):
        """Check the pitch shift, and return the duration and the relative vocal amplitude."""
        samples, sample_rate = soundfile.read(directory / "backing.wav")
        (cents, accompaniment_amplitude), (_, vocal_amplitude) = (
            measure_peak(samples[:, 0], hz * 2 ** (semitones / 12)) for hz in (659.3, VOCALS_HZ)
        )
        assert cents == pytest.approx(0, abs=3)
        return len(samples) / sample_rate, round(vocal_amplitude / accompaniment_amplitude, 2)

    options = ["--transpose=3", "--backing", f"--separator={tmp_path / 'stems'}"]
    assert main(["transcribe", str(song_path), "-o", str(directory.parent), *options]) == 0
    assert measure_backing(3) == (3, 0)
    accompaniment, _ = soundfile.read(directory / "accompaniment.wav")
    assert accompaniment[:, 0] == pytest.approx(generate_sines(CHORD_HZ, 3), abs=1e-6)

    assert main(["engrave", str(directory), "--clef=bass"]) == 0
    assert measure_backing(3) == (3, 0)
    assert main(["engrave", str(directory), "--transpose=-14", "--speed=0.75", "--guide"]) == 0
    assert measure_backing(-2) == (4, 0.25)
    capsys.readouterr()
    assert main(["engrave", str(directory), "--transpose=1"]) == 0
    assert "backing.wav was out of date" in capsys.readouterr().err
    assert not (directory / "backing.wav").exists()
    assert not (directory / "kept").exists()


def test_transcribe_keeps_stems_of_another_separator(song_path, tmp_path):
    arguments = [str(song_path), "-o", str(tmp_path / "out")]
    assert main(["separate", *arguments, "--separator=repet_sim"]) == 0
    vocals_path = tmp_path / "out" / "song" / "vocals.wav"
    expected, _ = soundfile.read(vocals_path)
    assert main(["transcribe", *arguments, "--player", "--backing"]) == 0
    np.testing.assert_array_equal(soundfile.read(vocals_path)[0], expected)
    assert not vocals_path.with_name("kept").exists()


def test_saved_backing_track_equals_in_memory_one(song_path, tmp_path):
    result = sepmelody.transcribe(song_path, model=str(tmp_path / "stems"))
    assert result.backing().samples.equal(result.separation.accompaniment.samples)
    transposed = result.corrected(transpose=-2)
    transposed.save(tmp_path / "out", speed=0.8)
    saved = sepmelody.load(tmp_path / "out" / "backing.wav")
    assert saved.samples.equal(transposed.backing(speed=0.8).samples)
    assert saved.duration == 3.75
    with pytest.raises(SettingsError, match=r"requires the song's stems.*with --stems"):
        sepmelody.engrave(tmp_path / "out", backing=True)
    with pytest.raises(SettingsError, match=r"0\.5 to 1\.5"):
        result.backing(speed=80)


@pytest.mark.parametrize(("duration_s", "sample_rate"), [(2, SAMPLE_RATE), (3, 2 * SAMPLE_RATE)])
def test_guide_rejects_mismatched_vocals(song_path, tmp_path, duration_s, sample_rate):
    options = ["--stems", f"--separator={tmp_path / 'stems'}"]
    assert main(["transcribe", str(song_path), "-o", str(tmp_path / "out"), *options]) == 0
    directory = tmp_path / "out" / "song"
    write_wav(directory / "vocals.wav", np.zeros((2, duration_s * SAMPLE_RATE)), sample_rate)
    transcription = sepmelody.load_transcription(directory)
    assert transcription.backing().duration == 3
    with pytest.raises(SettingsError, match=r"vocals\.wav: differs from .*accompaniment\.wav"):
        transcription.backing(guide=True)
