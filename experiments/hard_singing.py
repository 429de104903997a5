"""Measure singing that is hard to detect: python experiments/hard_singing.py DATA [WEIGHTS]."""

import sys
from collections.abc import Iterator
from pathlib import Path

import mir_eval
import numpy as np
from scipy import signal

import sepmelody
from sepmelody.datasets.public import load_mir1k
from sepmelody.datasets.ultrastar import load_charts

MIN_NOTE_S = 1.2
TELEPHONE_BAND_HZ = (300, 3400)
SINGER_COUNT, REVERB_TIME_S = 12, 2.0


def score_melody(model, samples, sample_rate, reference) -> tuple[float, float]:
    """Return the overall accuracy, and the fraction of sung frames that are voiced and on pitch."""
    melody = sepmelody.extract_melody(samples.astype(np.float32), sample_rate, model=model)
    scores = mir_eval.melody.evaluate(
        reference.times, reference.at(reference.times), melody.times, melody.at(melody.times)
    )
    return scores["Overall Accuracy"], scores["Raw Pitch Accuracy"]


def measure_held_notes(model, data: Path) -> float:
    """Return the fraction of voiced frames in the second halves of long charted notes."""
    voiced = []
    for track in load_charts(data / "songs"):
        song = track.load()
        melody = sepmelody.extract_melody(song.mixture, model=model)
        for onset_s, offset_s, *_ in song.notes:
            if offset_s - onset_s >= MIN_NOTE_S:
                start, stop = np.searchsorted(melody.times, [(onset_s + offset_s) / 2, offset_s])
                voiced.append(melody.voiced[start:stop])
    return np.concatenate(voiced).mean()


def render_unison(vocals, sample_rate: int, rng):
    """Return stereo copies of mono ``vocals``, each with its own lag, drift and pan, in a hall."""
    times = np.arange(len(vocals)) / sample_rate
    choir = np.zeros((2, len(vocals)))
    for _ in range(SINGER_COUNT):
        drift_s = 0.004 * np.sin(2 * np.pi * (rng.uniform(0.2, 0.6) * times + rng.random()))
        copy = np.interp(times - rng.uniform(-0.03, 0.03) - drift_s, times, vocals)
        angle = rng.uniform(0.1, 0.4) * np.pi
        choir += np.outer([np.cos(angle), np.sin(angle)], copy)
    decay = 10 ** (-3 * np.linspace(0, 1, int(REVERB_TIME_S * sample_rate)))
    hall = rng.standard_normal((2, len(decay))) * decay
    hall /= np.linalg.norm(hall, axis=1, keepdims=True)
    choir += signal.fftconvolve(choir, hall, axes=1)[:, : len(vocals)]
    return choir * vocals.std() / choir.std()


def measure_all(model, data: Path) -> Iterator[tuple[str, float]]:
    songs = [track.load() for track in load_mir1k(data / "mir1k")[::4]]
    sample_rate, rng = songs[0].mixture.sample_rate, np.random.default_rng(0)
    band_pass = signal.butter(4, TELEPHONE_BAND_HZ, "bandpass", fs=sample_rate, output="sos")
    telephone, unison = [], []
    for song in songs:
        mixture, vocals = song.mixture.numpy()[0], song.vocals.numpy()[0]
        filtered = signal.sosfiltfilt(band_pass, mixture)
        telephone.append(score_melody(model, filtered, sample_rate, song.melody)[0])
        choir = render_unison(vocals, sample_rate, rng) + mixture - vocals
        unison.append(score_melody(model, choir, sample_rate, song.melody)[1])
    yield "Band-passed karaoke, overall accuracy", np.mean(telephone)
    yield "Unison choir, frames voiced and on pitch", np.mean(unison)
    examples = (sepmelody.example(3, seed=seed).mixture for seed in range(12))
    missed = [not sepmelody.extract_melody(each, model=model).voiced.any() for each in examples]
    yield "3 s examples with no voiced frame, of 12", sum(missed)
    yield "Long notes, frames voiced in the second half", measure_held_notes(model, data)


if __name__ == "__main__":
    data_directory, *weights = sys.argv[1:]
    default = sepmelody.SourceFilter()
    source_filter = default.with_weights(weights[0]) if weights else default
    for name, value in measure_all(source_filter, Path(data_directory)):
        print(f"{name}: {value:.3g}", flush=True)
