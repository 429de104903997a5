"""Baseline separators without learned weights, and the lower and upper bounds of a comparison."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool1d, normalize, softshrink

from sepmelody.datasets.track import Song
from sepmelody.dsp.stft import compute_power, istft, stft
from sepmelody.errors import DatasetError
from sepmelody.separation.interface import Needs
from sepmelody.settings import check_ranges
from sepmelody.types import Audio

log = logging.getLogger(__name__)
_OVERLAP = 4  # window length / hop
_WHOLE_SONG = Needs(piece_s=400, thread_safe=True)  # songs of up to 10 minutes are one chunk


def _apply_mask(
    mixture: Audio, window_s: float, overlap: int, compute_mask: Callable[[Tensor, int], Tensor]
) -> Audio:
    """Filter by ``compute_mask(spectra, hop)``, where ``spectra`` is (channels, bins, frames)."""
    hop = round(window_s * mixture.sample_rate / overlap / 2) * 2
    spectra = stft(mixture.samples, overlap * hop, hop)
    vocals = istft(spectra * compute_mask(spectra, hop), hop, mixture.samples.shape[-1])
    return Audio(vocals, mixture.sample_rate)


def _get_frequencies(spectra: Tensor, sample_rate: int) -> Tensor:
    return torch.linspace(0, sample_rate / 2, spectra.shape[1], device=spectra.device)[:, None]


@dataclass(frozen=True)
class MixtureBaseline:
    """No separation: each stem is half the mixture."""

    needs = Needs(piece_s=100, context_s=0, thread_safe=True)

    def __call__(self, mixture: Audio) -> Audio:
        return Audio(mixture.samples / 2, mixture.sample_rate)


@dataclass(frozen=True)
class Oracle:
    """The ideal Wiener mask, from the per-channel power of the reference stems."""

    window_s: float = 0.064

    needs = Needs(thread_safe=True)

    def __call__(self, mixture: Audio, truth: Song) -> Audio:
        if truth.vocals is None or truth.accompaniment is None:
            raise DatasetError("The oracle requires a dataset with reference stems.")
        stems = (truth.vocals.samples, truth.accompaniment.samples)

        def compute_mask(spectra: Tensor, hop: int) -> Tensor:
            powers = [compute_power(stft(s.to(spectra.device), _OVERLAP * hop, hop)) for s in stems]
            return powers[0] / (powers[0] + powers[1] + 1e-20)

        return _apply_mask(mixture, self.window_s, _OVERLAP, compute_mask)


@dataclass(frozen=True)
class Karaoke:
    """The karaoke filter of Duda, Nürnberger and Stober (2007), for centre-panned vocals.

    The side signal ``L - R`` has no vocals. It is the noise estimate of a gate on ``L + R``.

    >>> vocals = Karaoke()(example().mixture)
    """

    window_s: float = 2048 / 44_100
    memory_s: float = 0.25  # moving-average length of the side spectrum
    margin_db: float = 6.0  # gate threshold above that spectrum
    gated_db: float = -24.0
    smoothing_s: float = 0.15
    smoothing_hz: float = 150.0
    low_hz: float = 300.0
    high_hz: float = 1000.0

    needs = Needs(piece_s=100, thread_safe=True)

    def __post_init__(self) -> None:
        check_ranges(self, window_s=(0.008, 1), memory_s=(0, 60), margin_db=(-60, 60))
        check_ranges(self, gated_db=(-200, 0), smoothing_s=(0, 10), smoothing_hz=(0, 5e3))
        check_ranges(self, low_hz=(0, 2e4), high_hz=(self.low_hz + 1, 1e6))

    def __call__(self, mixture: Audio) -> Audio:
        if not has_side_signal(mixture):
            log.warning("The channels do not differ, so the karaoke filter is only a band-pass.")
        vocals = self.extract_mono_vocals(mixture).samples
        return Audio(vocals.expand_as(mixture.samples).contiguous(), mixture.sample_rate)

    def extract_mono_vocals(self, mixture: Audio) -> Audio:
        rate = mixture.sample_rate
        mid_side = [mixture.samples.mean(0)]
        if has_side_signal(mixture):
            mid_side.append((mixture.samples[0] - mixture.samples[1]) / 2)

        def compute_mask(spectra: Tensor, hop: int) -> Tensor:
            hz = _get_frequencies(spectra, rate)
            high_pass = 1 + (self.low_hz / (hz + 1e-3)) ** 8
            low_pass = 1 + (hz / self.high_hz) ** 8
            gate = self._compute_gate(compute_power(spectra), rate / hop) if len(spectra) > 1 else 1
            return (high_pass * low_pass) ** -0.5 * gate

        vocals = _apply_mask(
            Audio(torch.stack(mid_side), rate), self.window_s, _OVERLAP, compute_mask
        )
        return Audio(vocals.samples[:1], rate)

    def _compute_gate(self, power: Tensor, frame_rate: float) -> Tensor:
        threshold = _apply_box_filter(power[1], 0, self.memory_s * frame_rate) * 10 ** (
            self.margin_db / 10
        )
        gate = torch.where(power[0] > threshold, 1, 10 ** (self.gated_db / 20))
        gate = _apply_box_filter(gate, self.smoothing_hz / (frame_rate / _OVERLAP), 0)
        return _apply_box_filter(gate, 0, self.smoothing_s * frame_rate)


def has_side_signal(audio: Audio) -> bool:
    """Return whether the left and right channels differ."""
    front = audio.samples[:2]
    return bool((front[0] - front[-1]).norm() > 1e-3 * front.norm())


def _apply_box_filter(values: Tensor, bin_count: float, frame_count: float) -> Tensor:
    radii = (int(bin_count / 2), int(frame_count / 2))
    size = (2 * radii[0] + 1, 2 * radii[1] + 1)
    return avg_pool2d(values[None], size, 1, radii, count_include_pad=False)[0]


@dataclass(frozen=True)
class RepetSim:
    """REPET-SIM (Rafii and Pardo, 2012): the accompaniment is the median of similar frames."""

    neighbours: int = 100
    distance_s: float = 1.0  # minimum time between two neighbours of a frame
    high_pass_hz: float = 100.0  # lower frequencies are assigned to the accompaniment
    window_s: float = 0.064

    needs = _WHOLE_SONG

    def __post_init__(self) -> None:
        check_ranges(self, neighbours=(1, 1e6), distance_s=(0, 600), window_s=(0.008, 1))

    def __call__(self, mixture: Audio) -> Audio:
        def compute_mask(spectra: Tensor, hop: int) -> Tensor:
            magnitude = spectra.abs()
            radius = round(self.distance_s * mixture.sample_rate / hop)
            repeating = self._estimate_repeating_spectrum(magnitude.mT, radius).mT
            passband = _get_frequencies(spectra, mixture.sample_rate) > self.high_pass_hz
            return (1 - repeating / (magnitude + 1e-12)).clamp_min(0) * passband

        return _apply_mask(mixture, self.window_s, 2, compute_mask)

    def _estimate_repeating_spectrum(self, magnitude: Tensor, radius: int) -> Tensor:
        """Return the median over each frame's nearest neighbours, for (channels, frames, bins)."""
        normalized = normalize(magnitude.mean(0), dim=-1)
        neighbor_count = min(self.neighbours, len(normalized) // (radius + 1) + 1, len(normalized))
        medians = []
        for block in normalized.split(128):
            similarity = block @ normalized.T
            is_peak = similarity == max_pool1d(similarity, 2 * radius + 1, 1, radius)
            values, indices = torch.where(is_peak, similarity, -1).topk(neighbor_count)
            neighbors = magnitude[:, indices].masked_fill_(values[..., None] < 0, torch.nan)
            medians.append(neighbors.nanmedian(-2).values)
        return torch.cat(medians, 1)


@dataclass(frozen=True)
class RPCA:
    """Robust PCA (Huang et al., 2012): the vocals are the sparse part of the magnitudes."""

    sparsity: float = 1.0  # multiplied by 1 / sqrt(max(bins, frames))
    binary_gain: float | None = None  # binary mask |S| > gain |L|; None uses S as the magnitude
    window_s: float = 0.064
    tolerance: float = 1e-4
    iterations: int = 100

    needs = _WHOLE_SONG

    def __post_init__(self) -> None:
        check_ranges(self, sparsity=(1e-6, 1e6), iterations=(1, 1e6), window_s=(0.008, 1))

    def __call__(self, mixture: Audio) -> Audio:
        return _apply_mask(mixture, self.window_s, _OVERLAP, self._compute_mask)

    def _compute_mask(self, spectra: Tensor, hop: int) -> Tensor:
        magnitude = compute_power(spectra).mean(0).sqrt()
        sparsity = self.sparsity / max(magnitude.shape) ** 0.5
        low_rank, sparse = solve_robust_pca(magnitude, sparsity, self.tolerance, self.iterations)
        if self.binary_gain is not None:
            return sparse.abs() > self.binary_gain * low_rank.abs()
        return sparse.float() / (magnitude + 1e-12)


def solve_robust_pca(
    matrix: Tensor, sparsity: float, tolerance: float, iterations: int
) -> tuple[Tensor, Tensor]:
    """Return ``L`` and ``S`` that sum to ``matrix`` and minimize ``|L|_* + sparsity |S|_1``.

    This is the inexact augmented Lagrangian method (Lin, Chen and Ma, 2010).
    """
    if matrix.shape[0] > matrix.shape[1]:
        low_rank, sparse = solve_robust_pca(matrix.T, sparsity, tolerance, iterations)
        return low_rank.T, sparse.T
    matrix = matrix.double()
    low_rank = sparse = torch.zeros_like(matrix)
    if not matrix.any():
        return low_rank, sparse
    spectral_norm = float(torch.linalg.eigvalsh(matrix @ matrix.T)[-1].sqrt())
    dual = matrix / max(spectral_norm, float(matrix.abs().max()) / sparsity)
    penalty = 1.25 / spectral_norm
    for _ in range(iterations):
        target = matrix + dual / penalty
        sparse = softshrink(target - low_rank, sparsity / penalty)
        low_rank = _shrink_singular_values(target - sparse, 1 / penalty)
        residual = matrix - low_rank - sparse
        if residual.norm() < tolerance * matrix.norm():
            break
        dual, penalty = dual + penalty * residual, 1.5 * penalty
    return low_rank, sparse


def _shrink_singular_values(matrix: Tensor, threshold: float) -> Tensor:
    """Soft-threshold a wide matrix's singular values. Its Gram matrix is cheaper than an SVD."""
    eigenvalues, vectors = torch.linalg.eigh(matrix @ matrix.T)
    is_kept = eigenvalues > threshold**2
    vectors = vectors[:, is_kept]
    return (vectors * (1 - threshold / eigenvalues[is_kept].sqrt())) @ (vectors.T @ matrix)
