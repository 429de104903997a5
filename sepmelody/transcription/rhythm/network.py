"""A temporal convolutional network for beats and downbeats, after Davies and Böck (2019).

Its features are coarse and encode no absolute pitch, so that it generalizes from rendered MIDI
to commercial recordings.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from sepmelody.dsp.filterbanks import build_chroma_filterbank
from sepmelody.io.files import load_tensors, save_tensors
from sepmelody.types import Array, PathName

FRAME_RATE = 50
WEIGHTS_PATH = Path(__file__).with_name("weights.safetensors")
_CONTENT_TYPE, _FORMAT_VERSION = "beat weights", 1
# The prefix of each submodule's tensor keys in a weights file.
_STORED_PREFIXES = {"encoder": "first", "dilated": "spread", "pointwise": "mix", "head": "last"}
_FEATURE_COUNT, _WIDTH, _KERNEL_SIZE = 66, 48, 3
_DILATIONS = (1, 2, 4, 8, 16, 32, 64, 128, 3, 12, 24, 48, 96, 6, 1)
_FLUX_FEATURES = slice(24, 48)
_NOVELTY_WINDOW_LENGTHS = (6, 12, 25, 50, 100)
_BLOCK_LENGTH, _CONTEXT_LENGTH = 30 * FRAME_RATE, 6 * FRAME_RATE


class Activations(NamedTuple):
    """Beat and downbeat probabilities and the spectral flux, each (frames,) at ``FRAME_RATE``."""

    beat: Array
    downbeat: Array
    flux: Array


def compute_beat_features(spectrogram: Tensor) -> Tensor:
    """Map semitone magnitudes (batch, frames, 96) to levels, flux and novelty (batch, frames, 66).

    Each band is normalized by its mean, for invariance to gain and equalization.
    """
    band_means = _pool_bands(spectrogram.mean(1, keepdim=True), 4).repeat_interleave(4, -1)
    mean = band_means.mean(-1, keepdim=True)
    levels = (3 * spectrogram / (band_means + 0.03 * mean + 1e-6)).log1p()
    flux = levels.diff(dim=1, prepend=levels[:, :1]).relu()
    before, after = _compute_adjacent_means(levels, 5)
    features = [_pool_bands(levels, 4) - 1.2, 5 * _pool_bands(flux, 4)]
    features.append(4 * _pool_bands((after - before).relu(), 12))
    semitones = (spectrogram[..., :72] / (mean + 1e-6)).log1p()
    chroma = semitones[..., 24:] @ build_chroma_filterbank(torch.arange(48.0)).T
    for profile in (semitones[..., 8:32], chroma):
        centered = profile - profile.mean(-1, keepdim=True)
        for window_length in _NOVELTY_WINDOW_LENGTHS:
            before, after = _compute_adjacent_means(centered, window_length)
            novelty = normalize(after, dim=-1, eps=0.05) - normalize(before, dim=-1, eps=0.05)
            features.append(2 * novelty.norm(dim=-1, keepdim=True) - 1)
    return torch.cat(features, -1)


def _pool_bands(bands: Tensor, size: int) -> Tensor:
    return bands @ torch.eye(bands.shape[-1] // size).repeat_interleave(size, 0) / size


def _compute_adjacent_means(sequence: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return the means over frames [t - length, t) and [t, t + length), for each frame t."""
    totals = pad(sequence, (0, 0, length + 1, length - 1)).cumsum(1)
    means = (totals[:, length:] - totals[:, :-length]) / length
    return means[:, :-length], means[:, length:]


class BeatNetwork(nn.Module):
    """A stack of residual dilated convolutions, implemented as linear layers."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(_FEATURE_COUNT, _WIDTH)
        self.dilated = nn.ModuleList(nn.Linear(_KERNEL_SIZE * _WIDTH, _WIDTH) for _ in _DILATIONS)
        self.pointwise = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in _DILATIONS)
        self.head = nn.Linear(_WIDTH, 2)

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, frames, 66) to beat and downbeat logits (batch, frames, 2)."""
        hidden, frame_count = self.encoder(features), features.shape[1]
        for index, dilation in enumerate(_DILATIONS):
            padded = pad(hidden, (0, 0, dilation, dilation))
            taps = torch.cat([padded[:, :frame_count], hidden, padded[:, -frame_count:]], -1)
            hidden = hidden + self.pointwise[index](self.dilated[index](taps).relu())
        return self.head(hidden)

    def save_weights(self, path: PathName) -> None:
        weights = {_get_stored_key(key): value.half() for key, value in self.state_dict().items()}
        save_tensors(path, _CONTENT_TYPE, _FORMAT_VERSION, weights, {})

    @torch.inference_mode()
    def predict_activations(self, spectrogram: Array, frame_rate: float) -> Activations:
        """Resample ``spectrogram`` (frames, 96) from ``frame_rate``, and process it in blocks."""
        if frame_rate != FRAME_RATE:
            positions = np.arange(0, len(spectrogram) - 0.5, frame_rate / FRAME_RATE)
            spectrogram = spectrogram[positions.round().astype(int)]
        blocks, frame_count = [], len(spectrogram)
        for frames in np.array_split(np.arange(frame_count), frame_count // _BLOCK_LENGTH + 1):
            start, stop = max(frames[0] - _CONTEXT_LENGTH, 0), frames[-1] + 1 + _CONTEXT_LENGTH
            features = compute_beat_features(torch.tensor(spectrogram[None, start:stop]).float())
            flux = features[..., _FLUX_FEATURES].mean(-1, keepdim=True)
            blocks.append(torch.cat([self(features).sigmoid(), flux], -1)[0, frames - start])
        return Activations(*torch.cat(blocks).T.double().numpy())


@cache
def load_network(path: PathName = WEIGHTS_PATH) -> BeatNetwork:
    with torch.device("meta"):  # skips the initialization, which would advance the global RNG
        network = BeatNetwork()
    weights, _ = load_tensors(path, _CONTENT_TYPE, _FORMAT_VERSION)
    state = {key: weights[_get_stored_key(key)].float() for key in network.state_dict()}
    network.load_state_dict(state, assign=True)
    return network


def _get_stored_key(key: str) -> str:
    submodule, suffix = key.split(".", 1)
    return f"{_STORED_PREFIXES[submodule]}.{suffix}"
