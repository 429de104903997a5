"""The fixed matrices of the voice model: glottal source spectra ``E`` and filter bases ``B``."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sepmelody.settings import check_ranges

_PERIOD_SAMPLES = 8192
_HANN_LOBE_BINS = 0.62  # standard deviation of a Gaussian fitted to the main lobe's power


class GlottalSource(Protocol):
    """A glottal pulse model."""

    def __call__(self, harmonics: Tensor, f0_hz: Tensor) -> Tensor:
        """Return the amplitudes of ``harmonics`` (1, 2, ...) at ``f0_hz`` (pitches, 1).

        The result broadcasts to (pitches, harmonics), and its scale is arbitrary.
        """


@dataclass(frozen=True)
class KLGLOTT88:
    """The glottal flow ``u^2 - u^3`` during the open phase (Klatt and Klatt, 1990).

    To learn ``open_quotient``, pass a tensor that requires a gradient.
    """

    open_quotient: float | Tensor = 0.25

    def __post_init__(self) -> None:
        _check_period_fractions(self)

    def __call__(self, harmonics: Tensor, f0_hz: Tensor) -> Tensor:
        # The Fourier integral of the flow derivative 2u - 3u^2 over 0 < u < 1.
        x = 2j * math.pi * self.open_quotient * harmonics.double()
        phasor = (-x).exp()
        return ((phasor + (2 + 4 * phasor) / x - 6 * (1 - phasor) / x**2) / x).abs()


@dataclass(frozen=True)
class Rosenberg:
    """The trigonometric pulse of Rosenberg (1971). Durations are fractions of the period."""

    opening: float | Tensor = 0.4
    closing: float | Tensor = 0.16

    def __post_init__(self) -> None:
        _check_period_fractions(self)

    def __call__(self, harmonics: Tensor, f0_hz: Tensor) -> Tensor:
        time = torch.arange(_PERIOD_SAMPLES, dtype=torch.float64) / _PERIOD_SAMPLES
        rise = (math.pi / 2 * time / self.opening).sin().square()
        fall = (math.pi / 2 * ((time - self.opening) / self.closing).clamp(max=1)).cos()
        flow_spectrum = torch.fft.rfft(torch.where(time < self.opening, rise, fall))
        return flow_spectrum[harmonics.long()].abs() * harmonics  # lip radiation differentiates


def _check_period_fractions(source: object) -> None:
    names = [name for name, value in vars(source).items() if not isinstance(value, Tensor)]
    check_ranges(source, **dict.fromkeys(names, (0.01, 1)))


def source_spectra(
    f0_hz: Tensor,
    frequencies: Tensor,
    source: GlottalSource = KLGLOTT88(),
    *,
    spread: float = 0.0,
    breath: float = 1e-3,
) -> Tensor:
    """Return ``E`` (bins, pitches): the Hann-window power spectrum of each pitch, with mean 1.

    Each harmonic is the window's main lobe, widened by ``spread`` times its frequency to model F0
    variation within a frame. ``breath`` is the relative noise power between harmonics.
    """
    f0_hz = f0_hz[:, None]
    harmonic_count = int(frequencies[-1] / f0_hz.min()) + 2
    amplitudes = source(torch.arange(1, harmonic_count + 1, dtype=f0_hz.dtype), f0_hz)
    power = amplitudes.to(f0_hz.dtype).square().expand(len(f0_hz), harmonic_count)
    nearest = (frequencies / f0_hz).round().clamp_min(1)
    spectra = breath * power.gather(1, nearest.long() - 1)
    lobe_hz = _HANN_LOBE_BINS * frequencies[1]
    width_hz = torch.hypot(lobe_hz, spread * frequencies)
    for harmonic in (nearest - 1, nearest, nearest + 1):
        squared_distance = ((frequencies - harmonic * f0_hz) / width_hz).square().clamp_max(60)
        peak = power.gather(1, (harmonic.long() - 1).clamp_min(0)) * (harmonic > 0)
        spectra = spectra + peak * (-0.5 * squared_distance).exp() * (lobe_hz / width_hz)
    return (spectra / spectra.mean(1, keepdim=True)).clamp_min(1e-9).T


class FilterBasis(Protocol):
    """The basis ``B`` of the vocal-tract filters ``Phi = B A``."""

    def __call__(self, frequencies: Tensor) -> Tensor:
        """Return non-negative basis functions (bins, functions) at ``frequencies`` in Hz."""


@dataclass(frozen=True)
class HannBumps:
    """``count`` overlapping Hann windows that sum to 1, evenly spaced in ``frequency ** warp``.

    Their combinations are smooth, so a filter cannot model the harmonics of the source.
    """

    count: int = 50
    warp: float = 0.7

    def __post_init__(self) -> None:
        check_ranges(self, count=(1, 8193), warp=(0.05, 4))

    def __call__(self, frequencies: Tensor) -> Tensor:
        position = (frequencies / frequencies.max()) ** self.warp * (self.count - 1)
        distance = (position[:, None] - torch.arange(self.count, device=position.device)).abs()
        return torch.where(distance < 1, (math.pi / 2 * distance).cos().square(), 0)


@dataclass(frozen=True)
class Unconstrained:
    """The identity basis, as in Durrieu, Richard and David (2008)."""

    def __call__(self, frequencies: Tensor) -> Tensor:
        return torch.eye(len(frequencies), dtype=frequencies.dtype)
