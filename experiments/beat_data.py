"""Generate the beat network's training clips, as spectrograms with beat annotations.

    python experiments/beat_data.py CLIPS
    python experiments/beat_data.py CLIPS --label WEIGHTS RECORDING...

The first command renders random scores, and skips the shards that exist in CLIPS. It requires
the Debian packages fluidsynth, fluid-soundfont-gm and musescore-general-soundfont. The second
adds real instrumental recordings, pseudo-labeled by a network trained on the rendered clips.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from beat_scores import CLIP_S, generate_score
from sampled_music import DRUM_CHANNEL, PAN, SOUNDFONTS, VOLUME, render_events
from scipy.signal import fftconvolve

from sepmelody.dsp.clips import frequencies
from sepmelody.dsp.resample import resample
from sepmelody.dsp.stft import stft
from sepmelody.io.decode import load
from sepmelody.settings import GridSettings, ScoreSettings
from sepmelody.transcription.features import build_semitone_filterbank
from sepmelody.transcription.rhythm.estimate import RhythmFeatures, estimate_grid, sample_peaks
from sepmelody.transcription.rhythm.network import FRAME_RATE, load_network

GRID = GridSettings()
SHARD_COUNT, SCORES_PER_SHARD = 6, 200
TERNARY_SHARDS = (5,)  # only triple and compound metres, which are otherwise rare
ATTACK_DELAY_S = 0.008  # from a note-on event to the attack of the soundfont's sample
NOTE_OFF, NOTE_ON, CONTROL_CHANGE, PROGRAM_CHANGE = 0x80, 0x90, 0xB0, 0xC0
ALL_SOUND_OFF = 120


def compute_spectrogram(samples):
    """Return semitone magnitudes (frames, 96), like those of ``SpectralFeatures``."""
    samples = torch.from_numpy(samples).float()
    magnitudes = stft(samples / (samples.std() + 1e-9), GRID.window, GRID.hop).abs() / 20
    return (build_semitone_filterbank(frequencies(GRID)) @ magnitudes).T.half().numpy()


def load_spectrogram(path):
    return compute_spectrogram(resample(load(path), GRID.sample_rate).samples.mean(0).numpy())


def humanize_score(score, rng):
    """Return MIDI events with tempo drift and jitter, the beat times and the downbeat times."""
    beat_indices = np.arange(-1, 2 * CLIP_S * score.tempo / 60 + 8 * score.beats_per_bar)
    variability, beat_count = rng.choice([0, 0.3, 0.6, 1]), len(beat_indices)
    drift = np.cumsum(rng.normal(0, 0.004, beat_count)) + rng.normal(0, 0.012, beat_count)
    beats_s = np.cumsum(60 / score.tempo * np.exp(variability * drift))
    beats_s -= np.interp(rng.uniform(0, 3 * score.beats_per_bar), beat_indices, beats_s)
    events = []
    for channel in np.unique(score.notes[:, 2]).astype(int).tolist():
        notes = score.notes[score.notes[:, 2] == channel]
        if rng.random() < 0.2 and channel != score.notes[0, 2]:  # a late entry or an early end
            boundary = score.beats_per_bar * rng.integers(2, 10)
            notes = notes[(notes[:, 0] > boundary - 0.1) == (rng.random() < 0.5)]
        starts, durations, _, pitches, velocities = notes.T
        onsets_s, offsets_s = np.interp([starts, starts + durations], beat_indices, beats_s)
        # Simultaneous notes have the same jitter.
        jitter_table_s = rng.normal(0, 0.003 + 0.011 * variability, 4096)
        jitter_s = jitter_table_s[np.rint(starts * 6).astype(int) % 4096]
        onsets_s += jitter_s + rng.normal(0, 0.006 * variability)
        offsets_s = np.clip(offsets_s + jitter_s - 0.02, onsets_s + 0.03, CLIP_S)
        velocities = np.clip(velocities + rng.normal(0, 3 + 8 * variability, len(notes)), 15, 127)
        events.append((0, (PROGRAM_CHANGE + channel, int(score.programs.get(channel, 0)))))
        # Panning the drums left and all other parts right yields two stems from one rendering.
        controls = {VOLUME: int(rng.integers(70, 120)), PAN: 127 * (channel != DRUM_CHANNEL)}
        events += [(0, (CONTROL_CHANGE + channel, *control)) for control in controls.items()]
        events.append((CLIP_S + 0.5, (CONTROL_CHANGE + channel, ALL_SOUND_OFF, 0)))
        rows = zip(onsets_s, offsets_s, pitches, velocities, strict=True)
        for onset_s, offset_s, pitch, velocity in rows:
            if 0 < onset_s < CLIP_S - 0.05 and 0 < pitch < 128:
                events.append((onset_s, (NOTE_ON + channel, int(pitch), int(velocity))))
                events.append((offset_s, (NOTE_OFF + channel, int(pitch), 0)))
    return events, beats_s, beats_s[beat_indices % score.beats_per_bar == 0]


def mix_stems(stems, drums_db, rng):
    """Mix the drums at ``drums_db`` relative to the other stem, with reverb and saturation."""
    drums, pitched = stems.T
    mixture = pitched + 10 ** (drums_db / 20) * drums * min(pitched.std() / (drums.std() + 1e-9), 3)
    times_s = np.arange(GRID.sample_rate) / GRID.sample_rate
    impulse_response = rng.normal(size=len(times_s)) * np.exp(-times_s / rng.uniform(0.04, 0.3))
    impulse_response *= 10 ** rng.uniform(-1.2, 0) / np.linalg.norm(impulse_response)
    mixture = mixture + fftconvolve(mixture, impulse_response.astype(np.float32))[: len(mixture)]
    return np.tanh(mixture / (mixture.std() + 1e-9) * 10 ** rng.uniform(-1.5, 0.1))


def append_targets(spectrogram, beats, downbeats):
    """Append two columns: the distances in frames to the nearest beat and downbeat."""
    frames = np.arange(len(spectrogram))[:, None]
    distances = [np.abs(frames - times_s * FRAME_RATE).min(1) for times_s in (beats, downbeats)]
    return np.column_stack([spectrogram, *distances]).astype(np.float16)


def generate_shard(shard_index):
    """Return (clips, frames, 98): two mixes of each of ``SCORES_PER_SHARD`` random scores."""
    rng = np.random.default_rng(shard_index)
    scores = [generate_score(rng, shard_index in TERNARY_SHARDS) for _ in range(SCORES_PER_SHARD)]
    performances = [humanize_score(score, rng) for score in scores]
    event_lists, soundfont = [events for events, _, _ in performances], SOUNDFONTS[shard_index % 2]
    options = ["-R0", "-o", "synth.polyphony=48"]
    renderings = render_events(event_lists, soundfont, GRID.sample_rate, CLIP_S + 1, options)
    clips = []
    for (_, beats, downbeats), samples in zip(performances, renderings, strict=True):
        stems = samples[: CLIP_S * GRID.sample_rate].astype(np.float32)
        annotations = beats + ATTACK_DELAY_S, downbeats + ATTACK_DELAY_S
        for drums_db in (rng.uniform(-5, 5), rng.uniform(-20, -5)):
            spectrogram = compute_spectrogram(mix_stems(stems, drums_db, rng))
            clips.append(append_targets(spectrogram, *annotations))
    return np.stack(clips)


def label_recording(spectrogram, network):
    """Return clips with the beats that ``network`` predicts, or none if its confidence is low."""
    activations = network.predict_activations(spectrogram, FRAME_RATE)
    grid = estimate_grid(RhythmFeatures(activations, [], 1.0, np.zeros_like), ScoreSettings())
    other_beats = np.delete(grid.beats, grid.bar_starts)
    beat_probability = np.nanmean(sample_peaks(activations.beat, grid.beats))
    downbeat_probability = np.nanmean(sample_peaks(activations.downbeat, grid.downbeats))
    false_downbeat_probability = np.nanmean(sample_peaks(activations.downbeat, other_beats))
    if not (beat_probability > 0.5 and downbeat_probability > 3.5 * false_downbeat_probability):
        return []
    labeled = append_targets(spectrogram, grid.beats, grid.downbeats)
    length = CLIP_S * FRAME_RATE + 1
    return [labeled[start : start + length] for start in range(0, len(labeled) - length, length)]


def write_rendered_shards(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    for shard_index in range(SHARD_COUNT):
        if not (path := output_directory / f"rendered-{shard_index}.npy").exists():
            np.save(path, generate_shard(shard_index))


def write_labeled_shard(output_directory, weights_path, *recording_paths):
    network, clips = load_network(weights_path), []
    for path in recording_paths:
        clips += label_recording(load_spectrogram(path), network)
    np.save(output_directory / "records.npy", np.stack(clips))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--label", type=Path, nargs="+", metavar="FILE")
    arguments = parser.parse_args()
    if arguments.label:
        write_labeled_shard(arguments.output_directory, *arguments.label)
    else:
        write_rendered_shards(arguments.output_directory)
