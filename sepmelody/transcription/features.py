"""The compact spectral features that transcription retains from each separated chunk."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sepmelody.dsp.clips import frequencies
from sepmelody.dsp.filterbanks import build_triangular_filterbank
from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.models import HannBumps
from sepmelody.separation.interface import FrameFeatures
from sepmelody.types import Array

_MAX_SOLO_POWER = 0.02  # accompaniment power at or below which the vocals count as solo


class SpectralFeatures(NamedTuple):
    """Features with frames on the first axis. Powers are relative to the mixture's mean."""

    vocal_powers: Array  # (frames, bands)
    accompaniment_power: Array  # (frames,)
    accompaniment_semitones: Array  # (frames, 96): float16 magnitudes, from C1

    @classmethod
    def from_frames(cls, frames: FrameFeatures) -> Self:
        """Compute the features from the mixture's power spectrogram and the vocal mask."""
        frequencies_hz, power, mask = frequencies(frames.grid), frames.power, frames.mask
        vocals = HannBumps(16, warp=0.5)(frequencies_hz).T.to(power) @ (power * mask.square())
        accompaniment = power.sqrt() * (1 - mask)
        semitones = (build_semitone_filterbank(frequencies_hz).to(power) @ accompaniment).half()
        return cls(vocals.T.numpy(), accompaniment.square().mean(0).numpy(), semitones.T.numpy())

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))

    @property
    def accompaniment_presence(self) -> float:
        """A weight that rises from 0 for solo vocals to 1 for an accompanied song."""
        return float(np.clip(self.accompaniment_power.mean() / _MAX_SOLO_POWER / 2 - 0.5, 0, 1))


def build_semitone_filterbank(frequencies_hz: Tensor) -> Tensor:
    """Return (96, bins): triangles on the semitones from C1, with a half-width of a bin or more."""
    centers_hz = midi_to_hz(torch.arange(24.0, 120.0))
    half_widths_hz = (centers_hz * (2 ** (1 / 12) - 1)).clamp_min(frequencies_hz[1])
    return build_triangular_filterbank(frequencies_hz, centers_hz, half_widths_hz[:, None])
