"""Filterbank matrices (bands, bins), with the dtype and device of the first argument."""

import torch
from torch import Tensor


def build_triangular_filterbank(
    positions: Tensor, centers: Tensor, half_widths: Tensor | float = 1.0
) -> Tensor:
    """Return ``max(1 - |positions - centers| / half_widths, 0)``, on any frequency scale.

    ``positions`` is (bins), ``centers`` is (bands), and ``half_widths`` broadcasts to the result.
    """
    return (1 - (positions - centers[:, None]).abs() / half_widths).clamp_min(0)


def build_mel_filterbank(frequencies_hz: Tensor, band_count: int) -> Tensor:
    """Return triangles of peak 1 on the HTK mel scale, from 0 Hz to ``frequencies_hz[-1]``."""
    fractions = torch.linspace(0, 1, band_count + 2).to(frequencies_hz)
    edges = 700 * ((1 + frequencies_hz[-1] / 700) ** fractions - 1)
    centers, gaps = edges[1:-1], edges.diff()[:, None]
    half_widths = torch.where(frequencies_hz < centers[:, None], gaps[:-1], gaps[1:])
    return build_triangular_filterbank(frequencies_hz, centers, half_widths)


def build_chroma_filterbank(
    midi: Tensor, class_count: int = 12, *, deviation: float | None = None
) -> Tensor:
    """Fold bins with the pitches ``midi`` into ``class_count`` pitch classes, starting at C.

    Each bin belongs to its nearest class, or, with a ``deviation`` in semitones, to every class
    with a Gaussian weight of their circular distance.
    """
    classes = torch.arange(class_count).to(midi)[:, None]
    if deviation is None:
        return ((midi * (class_count / 12)).round() % class_count == classes).to(midi)
    distance = (midi - 12 * classes / class_count + 6) % 12 - 6
    return torch.exp(-0.5 * (distance / deviation) ** 2)
