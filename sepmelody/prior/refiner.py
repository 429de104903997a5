"""The first refiner, which corrects the phase and magnitude of masked vocals.

A real mask gives both sources the mixture's phase. After resynthesis and a second STFT, the
neighbors of a bin in time and frequency predict each source's own phase in that bin.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, relu6

from sepmelody.dsp.autograd import promote_precision, safe_power
from sepmelody.dsp.stft import compute_power
from sepmelody.prior.features import HOP, WINDOW, compute_local_mean
from sepmelody.prior.unet import create_zero_linear

REFINER_BIN_COUNT = 128  # up to 2 kHz, which holds most of a mask's error
NEIGHBOR_OFFSETS = ((0, 0), (0, -1), (0, 1), (-1, 0), (1, 0), (-2, 0), (2, 0))  # frames, bins
MAX_OFFSET = 2
_FEATURE_COUNT = 4 * len(NEIGHBOR_OFFSETS) + 4
_WIDTH = 32
MAX_GAIN = 2.0  # bounds the output for out-of-distribution input
_DILATIONS = ((1, 0), (0, 1), (2, 0), (0, 2), (4, 0), (0, 1))  # in frames, or in bins


class GatedConvBlock(nn.Module):
    """``x + relu6(conv(x)) * conv(x)``. The product can express a phase rotation."""

    def __init__(self, frame_dilation: int, bin_dilation: int) -> None:
        super().__init__()
        size, padding = (3, 1) if frame_dilation else (1, 3), (frame_dilation, bin_dilation)
        self.gate, self.value = (
            nn.Conv2d(_WIDTH, _WIDTH, size, padding=padding, dilation=max(padding))
            for _ in range(2)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, channels, frames, bins) to the same shape."""
        gate = relu6(self.gate(features), inplace=True)  # bounded, or the products would compound
        return torch.addcmul(features, gate, self.value(features))


class PhaseRefiner(nn.Module):
    """Predicts two complex gains per bin, on the vocals and the accompaniment estimates."""

    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Linear(_FEATURE_COUNT, _WIDTH)
        self.position = nn.Embedding(REFINER_BIN_COUNT, _WIDTH)
        nn.init.zeros_(self.position.weight)
        self.layers = nn.ModuleList(GatedConvBlock(*dilation) for dilation in _DILATIONS)
        self.write = create_zero_linear(_WIDTH, 4)

    def forward(self, mixture: Tensor, vocals: Tensor, valid: Tensor | None = None) -> Tensor:
        """Return the correction to ``vocals``. All are complex (batch, channels, frames, bins).

        ``valid`` (batch, frames) is false in padding.
        """
        sources = torch.stack([vocals, mixture - vocals])
        if valid is not None:
            sources = sources * valid[:, None, :, None]
        features, overlap = _compute_features(sources, valid)
        hidden = self.read(features)
        hidden = (hidden + self.position.weight.to(hidden.dtype)).relu_().permute(0, 3, 1, 2)
        for layer in self.layers:
            hidden = layer(hidden if valid is None else hidden * valid[:, None, :, None])
        gains = 0.2 * promote_precision(self.write(hidden.permute(0, 2, 3, 1)))
        gains = gains.clamp(-MAX_GAIN, MAX_GAIN) * overlap[..., None]
        gains = torch.view_as_complex(gains.unflatten(-1, (2, 2)))[:, None]
        return torch.addcmul(gains[..., 0] * sources[0], gains[..., 1], sources[1])


def _compute_features(sources: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return (batch, frames, bins, _FEATURE_COUNT), and the sources' overlap (0 to 1) in each bin.

    Phases are relative to the mixture's and summed over channels, so the features are invariant
    to gain, channel order and channel polarity.
    """
    mixture, powers = sources.sum(0), compute_power(sources).sum(2)
    total, mixture_power = powers.sum(0), compute_power(mixture).sum(1)
    valid = torch.ones_like(total[..., 0]) if valid is None else valid
    level = compute_local_mean(total.mean(-1, keepdim=True), valid) + 1e-20
    total = total + 1e-5 * level
    ratios = powers / total
    # In digital silence, the gradient of rsqrt would overflow.
    scale = ((ratios + 1e-3).sqrt() * total).sqrt().reciprocal()
    scaled = pad(sources * scale[:, :, None], (MAX_OFFSET,) * 4)
    reference = mixture.conj() * (mixture_power + 0.01 * total).sqrt().reciprocal()[:, None]

    frame_count, bin_count = total.shape[1:]
    phase_advance = torch.arange(bin_count, device=total.device) * (2 * torch.pi * HOP / WINDOW)
    features = [
        *(ratios + 1e-3).log() / 2 + 1,
        (mixture_power / total + 1e-3).log(),
        (total / level).log() / 2,
    ]
    for frame_offset, bin_offset in NEIGHBOR_OFFSETS:
        neighbors = scaled.narrow(-2, MAX_OFFSET + frame_offset, frame_count)
        neighbors = neighbors.narrow(-1, MAX_OFFSET + bin_offset, bin_count)
        products = (neighbors * (reference * (-1j * frame_offset * phase_advance).exp())).sum(2)
        features += [*products.real, *products.imag]
    overlap = safe_power(4 * ratios[0] * ratios[1], 0.5)
    return torch.stack(features).movedim(0, -1), safe_power(overlap, 0.5)
