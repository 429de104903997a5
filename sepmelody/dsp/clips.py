"""A padded batch of audio clips on the analysis grid: the input of the model and its components."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sepmelody.dsp.autograd import clone_if_tracked, promote_precision
from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.dsp.stft import compute_power, istft, make_length_mask, stft
from sepmelody.settings import GridSettings

_SILENCE_PEAK = 1e-7  # below the least significant bit of 24-bit audio


@dataclass(frozen=True, eq=False)
class Clips:
    """Normalized audio with cached spectral features. Construct it with :meth:`of`."""

    audio: Tensor  # (batch, channels, samples): zero mean, peak 1, zero in the padding
    lengths: Tensor  # (batch), in samples
    scale: Tensor  # (batch, 1, 1): the peak before normalization
    grid: GridSettings
    padded: bool  # whether `lengths` was passed
    known_f0: Tensor | None = None  # (batch, frames): user-supplied F0 in Hz, 0 if unvoiced
    high_band: Tensor | None = None  # (batch, 3 * HIGH_BAND_COUNT, frames): see dsp/high_band.py

    @classmethod
    def of(
        cls,
        audio: Tensor,
        grid: GridSettings,
        lengths: Tensor | None = None,
        known_f0: Tensor | None = None,
        high_band: Tensor | None = None,
    ) -> Clips:
        """Normalize ``audio`` (batch, channels, samples), sampled at ``grid.sample_rate``."""
        padded = lengths is not None
        if lengths is None:
            lengths = torch.full((len(audio),), audio.shape[-1])
        lengths = lengths.to(audio.device)
        valid = make_length_mask(lengths, audio.shape[-1])[:, None]
        audio = torch.where(valid, promote_precision(audio), 0)
        audio.sub_(audio.sum(-1, keepdim=True) / lengths.clamp_min(1)[:, None, None]).mul_(valid)
        peak = torch.linalg.vector_norm(audio, torch.inf, (1, 2), keepdim=True)
        gain = torch.where(peak > _SILENCE_PEAK, 1 / peak.clamp_min(_SILENCE_PEAK), 0)
        high_band = None if high_band is None else high_band * gain**2
        audio = clone_if_tracked(audio).mul_(gain)
        return cls(audio, lengths, peak, grid, padded, known_f0, high_band)

    @cached_property
    def spectra(self) -> Tensor:
        """The complex STFT (batch, channels, bins, frames), zero in the padding."""
        spectra = stft(self.audio, self.grid.window, self.grid.hop)
        return spectra.mul_(self.valid[:, None, None]) if self.padded else spectra

    @cached_property
    def power(self) -> Tensor:
        """The positive power spectrogram (batch, bins, frames), with mean 1 in each clip.

        Channel powers are summed, so a silent or inverted channel does not affect it.
        """
        power = compute_power(self.spectra.mT).sum(1)
        mean_power = (power.mean(-1) * self.valid).sum(-1) / self.valid.sum(-1)
        return power.div_(mean_power.clamp_min(1e-20)[:, None, None]).clamp_min_(1e-9).mT

    @cached_property
    def valid(self) -> Tensor:
        """A (batch, frames) mask that is false in the padding."""
        return make_length_mask(self.lengths // self.grid.hop + 1, self.frames)

    @cached_property
    def audible(self) -> Tensor:
        """A (batch, frames) mask of the valid frames that exceed -70 dB relative to the mean."""
        return self.valid & (self.power.mean(-2) > 1e-7)

    @property
    def frames(self) -> int:
        return self.audio.shape[-1] // self.grid.hop + 1

    @property
    def frame_rate(self) -> float:
        return self.grid.frame_rate

    def to_audio(self, spectra: Tensor) -> Tensor:
        """Invert the STFT ``spectra``, and restore the level of the input."""
        sample_count = self.audio.shape[-1]
        audio = istft(spectra, self.grid.hop, sample_count, self.valid[:, None])
        return audio.mul_(self.scale).mul_(make_length_mask(self.lengths, sample_count)[:, None])


def frequencies(grid: GridSettings) -> Tensor:
    """Return the center frequency of each STFT bin, in Hz."""
    return torch.fft.rfftfreq(grid.window, 1 / grid.sample_rate)


def pitch_axis(grid: GridSettings, subdivisions: int = 1) -> Tensor:
    """Return the pitch grid as MIDI numbers, aligned to the semitones of A4 = 440 Hz."""
    low, high = (round(hz_to_midi(hz) * grid.steps_per_semitone) for hz in (grid.fmin, grid.fmax))
    steps = torch.arange(low * subdivisions, high * subdivisions + 1)
    return steps / (grid.steps_per_semitone * subdivisions)


def interpolate_axis(values: Tensor, positions: Tensor, dim: int) -> Tensor:
    """Interpolate ``values`` linearly at fractional ``positions`` on ``dim``, clamped to range."""
    size = values.shape[dim]
    identity = torch.arange(size).float()
    if len(positions) == size and torch.allclose(positions.float(), identity, atol=1e-3):
        return values
    positions = positions.clamp(0, size - 1).to(values.device)
    lower = positions.long()
    upper = (lower + 1).clamp_max(size - 1)
    fraction = (positions - lower).to(values.dtype)
    values = values.movedim(dim, -1)
    return torch.lerp(values[..., lower], values[..., upper], fraction).movedim(-1, dim)
