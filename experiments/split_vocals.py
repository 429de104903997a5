"""Score the multi-voice model on mixtures of MIR-1K clips, and on real backing vocals.

    python experiments/split_vocals.py DATA [test|tune|songs|solo]

`test` uses ten pairs of DATA/mir1k clips, and `tune` the 14 other pairs on which the settings
were chosen. `songs` uses the first minute of each DATA/train/songs track that has a lead stem.
`solo` mixes 10 s of each DATA/train/voices singer with studio effects over an instrumental.
"""

import sys
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import median_filter

import sepmelody
from sepmelody import Audio, Melody
from sepmelody.datasets.public import load_mir1k
from sepmelody.dsp.pitch import hz_to_midi, midi_to_hz
from sepmelody.dsp.resample import resample_array
from sepmelody.evaluation.voices import score_multipitch
from sepmelody.metrics.separation import compute_sdr
from sepmelody.training import recordings
from sepmelody.training.augmentation.synthetic_sources import shift_pitch

SAMPLE_RATE = 16_000
HARMONY_DELAY_S = 0.025
CPU_TIMES_S = defaultdict(float)


def select_pairs(data_directory, split):
    tracks = load_mir1k(Path(data_directory, "mir1k"))
    tracks = [tracks[index] for index in np.random.default_rng(0).permutation(len(tracks))]
    pairs = zip(tracks[::2], tracks[1::2], strict=False)
    pairs = [(first, second) for first, second in pairs if first.singer != second.singer]
    return pairs[:10] if split == "test" else pairs[10:24]


def synthesize_harmony(song, semitones):
    """Return the vocals shifted by PSOLA, delayed and 6 dB lower, and their pitch track."""
    samples = resample_array(song.vocals.numpy()[0], SAMPLE_RATE, recordings.SAMPLE_RATE)
    samples = np.pad(samples, (0, -len(samples) % recordings.HOP_LENGTH))
    times = (np.arange(len(samples) // recordings.HOP_LENGTH) + 0.5) / 100
    f0_hz = song.melody.at(times)
    harmony_hz = f0_hz * 2 ** (semitones / 12)
    shifted = shift_pitch(samples, f0_hz, harmony_hz)
    shifted = resample_array(shifted, recordings.SAMPLE_RATE, SAMPLE_RATE)
    delayed = np.pad(shifted, (round(HARMONY_DELAY_S * SAMPLE_RATE), 0))
    harmony = torch.from_numpy(delayed)[None, : song.vocals.samples.shape[-1]]
    gain = 0.5 * song.vocals.samples.norm() / harmony.norm()
    return gain * harmony, Melody.from_f0(times + HARMONY_DELAY_S, harmony_hz)


def simulate_score(melody, rng):
    """Round a pitch track to semitones, and shift it by up to 80 ms."""
    voiced = melody.voiced
    midi = np.interp(melody.times, melody.times[voiced], hz_to_midi(melody.f0_hz[voiced]))
    f0_hz = midi_to_hz(median_filter(midi, 11).round()) * voiced
    return Melody.from_f0(melody.times + rng.uniform(-0.08, 0.08), f0_hz)


def score_mixture(stems, accompaniment, sample_rate, melodies=None, parts=()):
    """Separate and split the sum of the inputs. Return SDRs before and after splitting."""
    start_s = time.process_time()
    separation = sepmelody.separate(Audio(sum(stems) + accompaniment, sample_rate), device="cpu")
    middle_s = time.process_time()
    voices = sepmelody.split_vocals(separation, parts, device="cpu")
    CPU_TIMES_S["separate"] += middle_s - start_s
    CPU_TIMES_S["split"] += time.process_time() - middle_s
    scores = {"unsplit_sdr": compute_sdr(stems[0].numpy(), separation.vocals.numpy())}
    for number, (stem, voice) in enumerate(zip(stems, voices, strict=False), 1):
        scores[f"voice_{number}_sdr"] = compute_sdr(stem.numpy(), voice.audio.numpy())
    if melodies:
        scores |= score_multipitch(melodies, [voice.melody for voice in voices])
    return scores


def crop_melody(melody, duration_s):
    times = melody.times[melody.times < duration_s]
    return Melody.from_f0(times, melody.at(times))


def score_pairs(data_directory, split):
    rng = np.random.default_rng(0)
    for index, pair in enumerate(select_pairs(data_directory, split)):
        first, second = (track.load() for track in pair)
        lead, accompaniment = first.vocals.samples, first.accompaniment.samples
        harmony, melody = synthesize_harmony(first, (3 + index % 5) * (-1 if index % 3 == 2 else 1))
        melodies = [first.melody, melody]
        yield "harmony", score_mixture([lead, harmony], accompaniment, SAMPLE_RATE, melodies)
        yield "one singer", score_mixture([lead], accompaniment, SAMPLE_RATE, [first.melody])

        length = min(lead.shape[-1], second.vocals.samples.shape[-1])
        lead, other = lead[:, :length], second.vocals.samples[:, :length]
        duet = [lead, other * lead.norm() / other.norm()], accompaniment[:, :length], SAMPLE_RATE
        melodies = [crop_melody(song.melody, length / SAMPLE_RATE) for song in (first, second)]
        yield "duet, pitch tracks", score_mixture(*duet, melodies, melodies)
        scores = [simulate_score(melody, rng) for melody in melodies]
        yield "duet, score parts", score_mixture(*duet, melodies, scores)


def score_songs(data_directory):
    for lead_path in sorted(Path(data_directory, "train/songs").glob("*/lead.opus")):
        if lead_path.with_stem("vocals").exists():  # the backing vocals are not available alone
            continue
        paths = map(lead_path.with_stem, ("lead", "backing_vocals", "accompaniment"))
        audios = [sepmelody.load(path) for path in paths if path.exists()]
        sample_rate = audios[0].sample_rate
        length = min(60 * sample_rate, *(audio.samples.shape[-1] for audio in audios))
        *stems, accompaniment = (audio.samples[:, :length].expand(2, -1) for audio in audios)
        if all(stem.square().mean() > 1e-6 for stem in stems):
            name = "with backing vocals" if len(stems) == 2 else "lead only"
            scores = score_mixture(stems, accompaniment, sample_rate)
            print(f"{lead_path.parent.name} ({name}): {format_lead_sdr(scores)}")
            yield name, scores


def score_solo_singers(data_directory):
    voice_paths = sorted(Path(data_directory, "train/voices").glob("* - wet.opus"))
    band_paths = sorted(Path(data_directory, "train/instrumentals").glob("*.opus"))
    for voice_path, band_path in zip(voice_paths, cycle(band_paths), strict=False):
        audios = [sepmelody.load(path) for path in (voice_path, band_path)]
        sample_rate = audios[0].sample_rate  # Opus always decodes at 48 kHz
        length = min(10 * sample_rate, *(audio.samples.shape[-1] for audio in audios))
        voice, band = (audio.samples[:, :length].expand(2, -1) for audio in audios)
        scores = score_mixture([voice], band * voice.norm() / band.norm(), sample_rate)
        print(f"{voice_path.stem}: {format_lead_sdr(scores)}")
        yield "one singer with effects", scores


def format_lead_sdr(scores):
    return f"{scores['unsplit_sdr']:.2f} dB unsplit, {scores['voice_1_sdr']:.2f} dB lead"


def main(data_directory, split="test"):
    score = {"songs": score_songs, "solo": score_solo_singers}.get(split)
    results = score(data_directory) if score else score_pairs(data_directory, split)
    table = pd.DataFrame([{"mixture": name, **scores} for name, scores in results])
    print(table.groupby("mixture").agg(["mean", "median"]).round(2).to_string())
    print(table["mixture"].value_counts().to_string())
    print(
        f"CPU time of splitting: {CPU_TIMES_S['split'] / CPU_TIMES_S['separate']:.0%} of separation"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
