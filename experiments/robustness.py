"""Robustness of the default model to codecs and hard cases: python experiments/robustness.py DATA.

This requires an ffmpeg executable with all of ENCODERS.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

import sepmelody
from sepmelody.datasets.directory import load_stem_directories
from sepmelody.io.annotations import read_melody
from sepmelody.metrics.melody import score_melody
from sepmelody.metrics.separation import compute_sdr

ENCODERS = {"ogg": "libvorbis", "opus": "libopus", "mp3": "libmp3lame", "m4a": "aac"}
HELD_NOTE_SECONDS, HELD_NOTE_HZ = range(8, 15), 295


def measure_voicing_changes(audio: sepmelody.Audio) -> float:
    """Return the largest fraction of frames whose voicing differs between a codec and WAV."""
    with TemporaryDirectory() as directory:
        wav_path, fractions = Path(directory, "song.wav"), []
        soundfile.write(wav_path, audio.numpy().T, audio.sample_rate, "FLOAT")
        expected = sepmelody.separate(wav_path).melody.voiced
        for suffix, encoder in ENCODERS.items():
            encoded_path = wav_path.with_suffix(f".{suffix}")
            options = ["-c:a", encoder, "-b:a", "96k"]
            if suffix == "ogg":  # Vorbis rejects 96 kbit/s for 22 kHz mono
                options += ["-ar", "44100"]
            command = ["ffmpeg", "-nostdin", "-v", "error", "-i", wav_path, *options, encoded_path]
            subprocess.run(command, check=True)
            actual = sepmelody.separate(encoded_path).melody.voiced[: len(expected)]
            fractions.append(np.mean(actual != expected[: len(actual)]))
    return max(fractions)


def measure_stem_energies(path: Path) -> list[float]:
    """Return the energy of the separated vocals, the accompaniment and their sum."""
    result = sepmelody.separate(path)
    stems = (result.vocals.numpy(), result.accompaniment.numpy())
    return [np.square(samples).sum() for samples in (*stems, sum(stems))]


def measure_held_note(stem: sepmelody.Audio) -> np.ndarray:
    """Return the energy at the held note's first six partials, for each of its seconds."""
    sample_rate, mono = stem.sample_rate, stem.numpy().mean(0)
    frames = [mono[second * sample_rate :][:sample_rate] for second in HELD_NOTE_SECONDS]
    power = np.abs(np.fft.rfft(frames)) ** 2
    partials_hz = HELD_NOTE_HZ * np.arange(1, 7)[:, None]
    return power[:, (np.abs(np.arange(power.shape[1]) / partials_hz - 1) < 0.02).any(0)].sum(1)


def evaluate_cases(root: Path):
    """Yield the name, metric, target and measured value of each hard case."""
    for name in ("sax over a band.flac", "violin over a band.flac"):
        vocals, _, mixture = measure_stem_energies(root / name)
        yield name, "% of the energy in the vocals", "under 5", 100 * vocals / mixture
    for track, min_sdr in zip(load_stem_directories(root), (8, 6.5), strict=True):
        song = track.load()
        sdr = compute_sdr(song.vocals.numpy(), sepmelody.separate(song.mixture).vocals.numpy())
        yield track.name, "SDR", f"{min_sdr} or more", sdr
    _, accompaniment, mixture = measure_stem_energies(root / "two singers alone.flac")
    attenuation_db = 10 * np.log10(mixture / accompaniment)
    yield "two singers", "accompaniment attenuation, dB", "18 or more", attenuation_db
    melody = sepmelody.separate(root / "high soprano.flac").melody
    scores = score_melody(read_melody(root / "high soprano.csv"), melody)
    yield "high soprano", "overall accuracy", "0.9 or more", scores["overall_accuracy"]
    result = sepmelody.separate(root / "held note.ogg")
    ratios = measure_held_note(result.vocals) / measure_held_note(result.accompaniment)
    metric = "minimum vocals-to-accompaniment ratio at the partials, dB"
    yield "held note", metric, "over 0", 10 * np.log10(min(ratios) + 1e-9)


if __name__ == "__main__":
    data_directory = Path(sys.argv[1])
    for name, metric, target, value in evaluate_cases(data_directory / "cases"):
        print(f"{name}: {metric}: {value:.2f} (target: {target})", flush=True)
    recordings = [
        track.load().mixture for track in load_stem_directories(data_directory / "records")
    ]
    recordings += map(sepmelody.load, sorted((data_directory / "instrumentals").iterdir()))
    fraction = np.mean(list(map(measure_voicing_changes, recordings)))
    print(f"Frames whose voicing a codec changes: {fraction:.1%}")
