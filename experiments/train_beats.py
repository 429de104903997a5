"""Train the beat network on the clips of experiments/beat_data.py, mixed with real vocals.

python experiments/train_beats.py DATA CLIPS weights.safetensors
"""

import argparse
from collections import deque
from pathlib import Path

import numpy as np
import torch
from beat_data import load_spectrogram
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate

from sepmelody.training.optimizer import Optimizer
from sepmelody.transcription.rhythm.network import (
    FRAME_RATE,
    BeatNetwork,
    compute_beat_features,
    load_network,
)

BATCH_SIZE, NEW_EXAMPLES_PER_STEP = 8, 4
FRAME_COUNT, BAND_COUNT = 800, 96
LEARNING_RATE = 4e-3
REAL_CLIP_WEIGHT = 3  # the sampling weight relative to a rendered clip
LOG_INTERVAL = 250


def load_vocals(data_directory):
    """Return (frames, 96) of solo vocals: the first minute of every second file."""
    paths = sorted(data_directory.glob("train/voices/*"))[::2]
    return np.concatenate([load_spectrogram(path)[: 60 * FRAME_RATE] for path in paths])


def sample_example(clip, vocals, rng):
    """Return an augmented excerpt of ``clip`` (frames, 96), and its targets (frames, 2)."""
    # Time stretching, transposition, equalization and a gain envelope.
    length = round(FRAME_COUNT * np.exp(rng.uniform(-0.1, 0.1)))
    start = rng.integers(len(clip) - length)
    clip = torch.from_numpy(clip[start : start + length].astype(np.float32))
    positions = torch.linspace(0, length - 1.001, FRAME_COUNT)
    indices = positions.long()
    clip = torch.lerp(clip[indices], clip[indices + 1], (positions - indices)[:, None])
    magnitudes = clip[:, (torch.arange(BAND_COUNT) + rng.integers(-3, 4)).clamp(0, BAND_COUNT - 1)]
    magnitudes = magnitudes * _sample_gain_curve(BAND_COUNT, 7, 0.5, rng)
    magnitudes = magnitudes * _sample_gain_curve(FRAME_COUNT, 6, 0.2, rng)[:, None]
    if rng.random() < 0.15:  # low-pass filter
        magnitudes[:, rng.integers(80, BAND_COUNT) :] *= 0.01
    if rng.random() < 0.15:  # high-pass filter
        magnitudes[:, : rng.integers(12, 30)] *= 0.1
    if rng.random() < 0.7:  # vocal leakage from an imperfect mask
        start = rng.integers(len(vocals) - FRAME_COUNT)
        excerpt = torch.from_numpy(vocals[start : start + FRAME_COUNT].astype(np.float32))
        excerpt *= 10 ** rng.uniform(-0.5, 0.2) * magnitudes.norm() / (excerpt.norm() + 1e-6)
        mixture_power = magnitudes.square() + excerpt.square() + 1e-9
        vocal_mask = rng.uniform(0.6, 1) * excerpt.square() / mixture_power
        magnitudes = mixture_power.sqrt() * (1 - vocal_mask)
    # Commercial recordings have denser spectra and softer attacks than rendered MIDI.
    magnitudes = torch.lerp(magnitudes, magnitudes.roll(1, 0), rng.uniform(0, 0.3))
    magnitudes = magnitudes ** rng.uniform(0.65, 1.1)
    noise = 10 ** rng.uniform(-1.8, 0.3) * magnitudes.mean(0)
    noise = noise * _sample_gain_curve(BAND_COUNT, 4, 0.7, rng)
    magnitudes = magnitudes.hypot(noise * (0.35 + torch.rand(FRAME_COUNT, BAND_COUNT)))
    return magnitudes, (-0.5 * (clip[:, BAND_COUNT:] / 1.2).square()).exp()


def _sample_gain_curve(length, knot_count, log_std, rng):
    knots = torch.tensor(rng.normal(0, log_std, (1, 1, knot_count)), dtype=torch.float32)
    return interpolate(knots, length, mode="linear")[0, 0].exp()


def train_network(network, clips, vocals, step_count, rng):
    optimizer, loss_weights, losses = Optimizer(network), torch.tensor([1.0, 3.0]), []
    # Augmentation takes as long as the gradient step, so each example is used more than once.
    replay_buffer = deque(maxlen=1000)
    for step in range(step_count):
        new_count = BATCH_SIZE if step < 20 else NEW_EXAMPLES_PER_STEP
        for index in rng.integers(len(clips), size=new_count):
            spectrogram, targets = sample_example(clips[index], vocals, rng)
            replay_buffer.append((compute_beat_features(spectrogram[None])[0], targets))
        replayed = rng.integers(len(replay_buffer), size=BATCH_SIZE - NEW_EXAMPLES_PER_STEP)
        batch = [replay_buffer[index] for index in [*range(-NEW_EXAMPLES_PER_STEP, 0), *replayed]]
        features, targets = map(torch.stack, zip(*batch, strict=True))
        features *= torch.rand(BATCH_SIZE, 1, features.shape[-1]) > 0.1  # feature dropout
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(features)
        frame_losses = binary_cross_entropy_with_logits(logits.float(), targets, reduction="none")
        loss = frame_losses.mean((0, 1))
        (loss @ loss_weights).backward()
        optimizer.step(LEARNING_RATE * min((step + 1) / 50, 1, 1.5 * (1 - step / step_count)))
        losses.append(loss.detach())
        if (step + 1) % LOG_INTERVAL == 0:
            mean_loss = torch.stack(losses[-LOG_INTERVAL:]).mean(0)
            print(step + 1, mean_loss.numpy().round(4), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("clips_directory", type=Path)
    parser.add_argument("weights_path", type=Path)
    parser.add_argument("--steps", type=int, default=4800)
    parser.add_argument("--start-from", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    shard_paths = sorted(arguments.clips_directory.glob("rendered-*.npy"))
    if (real_path := arguments.clips_directory / "records.npy").exists():
        shard_paths += [real_path] * REAL_CLIP_WEIGHT
    clips = [clip for path in shard_paths for clip in np.load(path, "r")]
    network = load_network(arguments.start_from) if arguments.start_from else BeatNetwork()
    vocals = load_vocals(arguments.data_directory)
    train_network(network, clips, vocals, arguments.steps, np.random.default_rng(0))
    network.save_weights(arguments.weights_path)
