"""Pitch tracking of unaccompanied vocals, with YIN's difference function."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sepmelody.dsp.hmm import viterbi
from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.dsp.stft import compute_power, stft
from sepmelody.types import Array

_WINDOW_S = 0.056
_OVERSAMPLING = 4
_MIN_MIDI = 36


class MonophonicTrack(NamedTuple):
    """Frame-level features of a monophonic signal."""

    midi: Array
    periodicity: Array  # near 1 if the signal is periodic at that pitch, near 0 for noise
    level: Array  # power relative to its 90th percentile


def downmix_to_mono(channels: Array) -> Array:
    """Return the channel mean, or the loudest channel if they cancel, without DC offset."""
    mono = max([channels.mean(0) * 1.2, *channels], key=np.linalg.norm)
    return mono - mono.mean()


def track_monophonic_pitch(
    vocals: Array, sample_rate: int, hop: int, max_midi: float = 86
) -> MonophonicTrack:
    """Track the pitch of mono ``vocals`` by Viterbi decoding of the periodicity at each lag."""
    midi = np.arange(_MIN_MIDI, max_midi, 0.2)
    periodicity, power = _compute_periodicity(vocals, sample_rate, hop, midi)
    # Multiples of the period score as high as the period, so shorter lags get a small bias.
    score = periodicity + 0.004 * (midi - _MIN_MIDI)
    interval = np.minimum(np.abs(midi - midi[:, None]), 8)
    path = viterbi(score * (power > 1e-3 * power.mean())[:, None], -0.06 * interval)
    level = power / (np.percentile(power, 90) + 1e-20)
    return MonophonicTrack(midi[path], periodicity[np.arange(len(path)), path], level)


def label_monophonic_pitch(
    vocals: Array, sample_rate: int, hop: int, max_midi: float = 86
) -> Array:
    """Return f0 in Hz for each frame: 0 if unvoiced, and NaN if the estimate is unreliable.

    Vocal stems contain harmonies, growls and reverb tails, which training should ignore.
    """
    midi, periodicity, level = track_monophonic_pitch(vocals, sample_rate, hop, max_midi)
    f0_hz = np.where((periodicity > 0.7) & (level > 0.01), midi_to_hz(midi), np.nan)
    return np.where((level <= 0.003) | (periodicity < 0.25), 0.0, f0_hz)


def _compute_periodicity(
    vocals: Array, sample_rate: int, hop: int, midi: Array
) -> tuple[Array, Array]:
    """Return one minus YIN's normalized difference (frames, pitches), and the power (frames)."""
    window_length = 2 * round(_WINDOW_S * sample_rate / 2)
    lags = torch.from_numpy((_OVERSAMPLING * sample_rate / midi_to_hz(midi)).round()).long()

    def compute_autocorrelation(power: Tensor) -> Tensor:
        values: Tensor = torch.fft.irfft(power, window_length * _OVERSAMPLING)[..., : lags[0] + 1]
        return values / (values[..., :1] + 1e-20)

    power = compute_power(stft(torch.from_numpy(vocals).float(), window_length, hop).mT)
    taper = compute_autocorrelation(compute_power(torch.fft.rfft(torch.hann_window(window_length))))
    blocks = []
    for block in power.split(1024):
        difference = (1 - compute_autocorrelation(block) / taper).clamp_min(1e-6)
        # Dividing by the cumulative mean rejects rumble, which correlates at every short lag.
        blocks.append(1 - difference[:, lags] * lags / difference.cumsum(-1)[:, lags])
    return torch.cat(blocks).clamp_min_(0).numpy(), power.sum(-1).numpy()
