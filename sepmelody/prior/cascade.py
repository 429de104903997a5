"""The large refiners, which run in cascade after the small one, each on its own STFT.

Each maps a mixture and a vocal estimate to a better estimate, so none depends on how the estimate
was made. Feature maps are (batch, frames, positions, channels). Spectra are pairs of real tensors,
because ``torch.compile`` does not fuse complex arithmetic.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, gelu, pad

from sepmelody.dsp.autograd import promote_precision, safe_power
from sepmelody.dsp.stft import istft, stft
from sepmelody.prior.features import SAMPLE_RATE
from sepmelody.prior.refiner import MAX_GAIN, MAX_OFFSET, NEIGHBOR_OFFSETS, GatedConvBlock
from sepmelody.prior.unet import (
    STRIDE,
    ResidualLSTM,
    create_zero_linear,
    fold_positions,
    unfold_positions,
)

ComplexPair = tuple[Tensor, Tensor]  # real and imaginary parts

HIGH_BAND_HZ = 3_200  # the lower edge of what HighBandRefiner corrects
_FINE_WIDTH, _COARSE_WIDTH, _BAND_WIDTH = 32, 64, 128
_POWER_FEATURE_COUNT = 12
_HIGH_FRAME_RATE, _HIGH_BIN_COUNT, _HIGH_GROUP_SIZE, _HIGH_BIN_WIDTH = 100, 256, 8, 16


class ConvBlock(nn.Module):
    """``x + linear(gelu(conv(norm(x))))``, over 3 frames by 3 positions."""

    def __init__(self, frame_dilation: int) -> None:
        super().__init__()
        dilation = (frame_dilation, 1)
        self.norm = nn.LayerNorm(_COARSE_WIDTH)
        self.conv = nn.Conv2d(_COARSE_WIDTH, _COARSE_WIDTH, 3, padding=dilation, dilation=dilation)
        self.projection = nn.Linear(_COARSE_WIDTH, _COARSE_WIDTH)

    def forward(self, features: Tensor) -> Tensor:
        convolved = _apply_channels_first(self.conv, self.norm(features))
        return features + self.projection(gelu(convolved))


class DualPathUNet(nn.Module):
    """Map (batch, frames, positions, input_size) to (batch, frames, positions, 32).

    Gated convolutions run on single positions, and ``lstm_count`` LSTMs on groups of 16,
    along frequency and time in turn. A dilation is a pair (frames, positions).
    """

    def __init__(
        self,
        input_size: int,
        position_count: int,
        lstm_count: int,
        encoder_dilations: Sequence[tuple[int, int]],
        decoder_dilations: Sequence[tuple[int, int]],
    ) -> None:
        super().__init__()
        self.input = nn.Linear(input_size, _FINE_WIDTH)
        self.fine_embedding = nn.Parameter(torch.zeros(position_count, _FINE_WIDTH))
        self.fine_encoder = nn.Sequential(*(GatedConvBlock(*pair) for pair in encoder_dilations))
        self.fine_to_coarse = nn.Linear(STRIDE * _FINE_WIDTH, _COARSE_WIDTH)
        self.coarse_encoder = ConvBlock(1)
        self.coarse_to_band = nn.Linear(STRIDE * _COARSE_WIDTH, _BAND_WIDTH)
        band_count = position_count // STRIDE**2
        self.band_embedding = nn.Parameter(0.1 * torch.randn(band_count, _BAND_WIDTH))
        self.lstms = nn.ModuleList(
            ResidualLSTM(_BAND_WIDTH, along_time=index % 2 == 1) for index in range(lstm_count)
        )
        self.band_norm = nn.LayerNorm(_BAND_WIDTH)
        self.band_to_coarse = nn.Linear(_BAND_WIDTH, STRIDE * _COARSE_WIDTH)
        self.coarse_decoder = ConvBlock(2)
        self.coarse_to_fine = nn.Linear(_COARSE_WIDTH, STRIDE * _FINE_WIDTH)
        self.fine_decoder = nn.Sequential(*(GatedConvBlock(*pair) for pair in decoder_dilations))

    def forward(self, features: Tensor) -> Tensor:
        fine = self.input(features)
        fine = _apply_channels_first(self.fine_encoder, fine + self.fine_embedding.to(fine.dtype))
        coarse = self.coarse_encoder(self.fine_to_coarse(fold_positions(fine, STRIDE)))
        bands = self.coarse_to_band(fold_positions(coarse, STRIDE))
        bands = bands + self.band_embedding.to(bands.dtype)
        for lstm in self.lstms:
            bands = lstm(bands, None)
        coarse = coarse + unfold_positions(self.band_to_coarse(self.band_norm(bands)), STRIDE)
        fine = fine + unfold_positions(self.coarse_to_fine(self.coarse_decoder(coarse)), STRIDE)
        return _apply_channels_first(self.fine_decoder, fine)


class LowBandRefiner(nn.Module):
    """Predict a complex filter for each of the first ``bin_count`` bins of a 16 kHz signal.

    Each source (vocals and accompaniment) gets four complex gains: three on its channel mean in
    consecutive frames, and one on each channel's difference from that mean.
    """

    phase_advance: Tensor

    def __init__(self, window_length: int, hop: int, bin_count: int, lstm_count: int) -> None:
        super().__init__()
        self.window_length, self.hop, self.bin_count = window_length, hop, bin_count
        feature_count = _POWER_FEATURE_COUNT + 4 * len(NEIGHBOR_OFFSETS)
        dilations = ((1, 0), (0, 1)), ((2, 0), (0, 2), (1, 0))
        self.body = DualPathUNet(feature_count, bin_count, lstm_count, *dilations)
        self.output = create_zero_linear(_FINE_WIDTH, 16)
        cycles = torch.arange(bin_count) * hop % window_length / window_length
        self.register_buffer("phase_advance", 2 * math.pi * cycles, persistent=False)

    def forward(self, mixture: Tensor, vocals: Tensor) -> Tensor:
        """Return the corrected ``vocals``. All three are (batch, channels, samples)."""
        bins = slice(0, self.bin_count)
        sources = _analyze_sources(mixture, vocals, self.window_length, self.hop, bins)
        correction = self.compute_correction(sources)
        return _add_correction(vocals, correction, self.window_length, self.hop, bins)

    def compute_correction(self, sources: ComplexPair) -> ComplexPair:
        """Map (2 sources, batch, channels, frames, bins) to (batch, channels, frames, bins)."""
        gains = _bound_gains(self.output(self.body(self._compute_features(sources))), sources)
        means = [part.mean(2, keepdim=True) for part in sources]
        padded = [pad(part, (MAX_OFFSET,) * 4) for part in means]
        taps = [self._get_neighbor(padded, frame_offset, 0) for frame_offset in (0, -1, 1)]
        terms = [
            _multiply((gain[0], gain[1]), tap)
            for gain, tap in zip(
                gains.unflatten(0, (4, 2, 2))[:, :, :, :, None],
                [*taps, (sources[0] - means[0], sources[1] - means[1])],
                strict=True,
            )
        ]
        real, imag = (sum(parts[1:], parts[0]).sum(0) for parts in zip(*terms, strict=True))
        return real, imag

    def _compute_features(self, sources: ComplexPair) -> Tensor:
        """Add each source's neighboring bins, with phases relative to the mixture's in this bin."""
        features, ratios, total = _compute_power_features(sources, SAMPLE_RATE // self.hop)
        scale = ((ratios + 1e-3).sqrt() * total).rsqrt()[:, :, None]
        padded = [pad(part * scale, (MAX_OFFSET,) * 4) for part in sources]
        real, imag = (part.sum(0) for part in sources)
        norm = ((real.square() + imag.square()).mean(1) + 0.01 * total).rsqrt()[:, None]
        reference = real * norm, -imag * norm
        for offsets in NEIGHBOR_OFFSETS:
            for part in _multiply(self._get_neighbor(padded, *offsets), reference):
                features += part.mean(2).unbind()
        return torch.stack(features).movedim(0, -1)

    def _get_neighbor(
        self, padded: Sequence[Tensor], frame_offset: int, bin_offset: int
    ) -> ComplexPair:
        """Shift padded spectra, and remove the phase advance of a stationary partial."""
        frame_count = padded[0].shape[-2] - 2 * MAX_OFFSET
        real, imag = (
            part.narrow(-2, MAX_OFFSET + frame_offset, frame_count).narrow(
                -1, MAX_OFFSET + bin_offset, self.bin_count
            )
            for part in padded
        )
        if not frame_offset:
            return real, imag
        angle = -frame_offset * self.phase_advance
        return _multiply((real, imag), (angle.cos(), angle.sin()))


class HighBandRefiner(nn.Module):
    """Predict real gains from 3.2 to 16 kHz, for each source's channel mean and differences.

    The window is 20 ms at any sample rate, so the bins are always 50 Hz apart.
    """

    def __init__(self) -> None:
        super().__init__()
        self.input = nn.Linear(_POWER_FEATURE_COUNT, _HIGH_BIN_WIDTH)
        group_width = _HIGH_GROUP_SIZE * _HIGH_BIN_WIDTH
        position_count = _HIGH_BIN_COUNT // _HIGH_GROUP_SIZE
        self.body = DualPathUNet(group_width, position_count, 2, [(1, 0)], [(0, 1), (1, 0)])
        self.to_bins = nn.Linear(_FINE_WIDTH, group_width)
        self.hidden = nn.Linear(_HIGH_BIN_WIDTH, _HIGH_BIN_WIDTH)
        self.output = create_zero_linear(_HIGH_BIN_WIDTH, 4)

    def forward(self, mixture: Tensor, vocals: Tensor, sample_rate: int) -> Tensor:
        """Return the corrected ``vocals``. All three are (batch, channels, samples)."""
        hop = round(sample_rate / _HIGH_FRAME_RATE)
        first_bin = 2 * HIGH_BAND_HZ // _HIGH_FRAME_RATE
        bins = slice(first_bin, first_bin + _HIGH_BIN_COUNT)
        # Complete the last hop, or the inverse STFT would divide it by a window near 0.
        padded = pad(torch.stack([mixture, vocals]), (0, -vocals.shape[-1] % hop))
        sources = _analyze_sources(padded[0], padded[1], 2 * hop, hop, bins)
        correction = self.compute_correction(sources)
        return _add_correction(vocals, correction, 2 * hop, hop, bins)

    def compute_correction(self, sources: ComplexPair) -> ComplexPair:
        """Map (2 sources, batch, channels, frames, bins) to (batch, channels, frames, bins)."""
        features = _compute_power_features(sources, _HIGH_FRAME_RATE)[0]
        by_bin = self.input(torch.stack(features).movedim(0, -1))
        context = self.to_bins(self.body(fold_positions(by_bin.relu(), _HIGH_GROUP_SIZE)))
        hidden = self.hidden((by_bin + unfold_positions(context, _HIGH_GROUP_SIZE)).relu())
        gains = _bound_gains(self.output(hidden.relu()), sources)
        mean_gains, channel_gains = gains.unflatten(0, (2, 2))[:, :, :, None]
        real, imag = (
            (mean_gains * part.mean(2, keepdim=True) + channel_gains * part).sum(0)
            for part in sources
        )
        return real, imag


class RefinerCascade(nn.Module):
    """A 128 ms window below 2 kHz, a 32 ms window below 4 kHz, and then the high band."""

    def __init__(self) -> None:
        super().__init__()
        self.low_band = nn.ModuleList(
            [LowBandRefiner(2048, 640, 256, lstm_count=8), LowBandRefiner(512, 192, 128, 2)]
        )
        self.high_band = HighBandRefiner()


def _multiply(left: ComplexPair, right: ComplexPair) -> ComplexPair:
    return (
        torch.addcmul(left[0] * right[0], left[1], right[1], value=-1),
        torch.addcmul(left[0] * right[1], left[1], right[0]),
    )


def _apply_channels_first(layer: nn.Module, features: Tensor) -> Tensor:
    return layer(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _analyze_sources(
    mixture: Tensor, vocals: Tensor, window_length: int, hop: int, bins: slice
) -> ComplexPair:
    """Return (2 sources, batch, channels, frames, bins). Bins above the Nyquist frequency are 0."""
    spectra = stft(torch.stack([vocals, mixture - vocals]), window_length, hop).mT[..., bins]
    padding = (0, bins.stop - bins.start - spectra.shape[-1])
    return pad(spectra.real, padding), pad(spectra.imag, padding)


def _add_correction(
    vocals: Tensor, correction: ComplexPair, window_length: int, hop: int, bins: slice
) -> Tensor:
    spectra = pad(torch.complex(*correction), (bins.start, window_length // 2 + 1 - bins.stop))
    return vocals + istft(spectra.mT, hop, vocals.shape[-1])


def _compute_power_features(
    sources: ComplexPair, frame_rate: int
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Return level-invariant features (batch, frames, bins), the power ratios and total power."""
    real, imag = sources
    powers = (real.square() + imag.square()).mean(2)
    mixture = real.sum(0), imag.sum(0)
    mixture_power, total = (mixture[0].square() + mixture[1].square()).mean(1), powers.sum(0)
    level = avg_pool1d(total.mean(-1)[:, None], 2 * frame_rate + 1, 1, frame_rate, False, False)
    level = level.mT + 1e-14
    total = total + 1e-5 * level
    ratios = powers / total
    sides = [part - part.mean(2, keepdim=True) for part in sources]
    side_powers = (sides[0].square() + sides[1].square()).mean(2)
    first_side = sides[0][:, :, 0].sum(0), sides[1][:, :, 0].sum(0)
    coherence = _multiply(first_side, (mixture[0].mean(1), -mixture[1].mean(1)))
    features = [
        *((ratios + 1e-3).log() / 2 + 1),
        *(2 * ratios - 1),
        (mixture_power / total + 1e-3).log(),
        (total / level).log() / 3 + 0.5,
        *(powers / level + 1e-6).log().mul(0.2).exp(),
        *(3 * safe_power(side_powers / (powers + 1e-3 * total), 0.5)),
        *(2 * part / total for part in coherence),
    ]
    return features, ratios, total


def _bound_gains(outputs: Tensor, sources: ComplexPair) -> Tensor:
    """Return (gains, batch, frames, bins), which is 0 in frames where the vocals are silent."""
    has_vocals = sources[0][0].abs().sum((1, 3), keepdim=True)[:, 0] > 0
    outputs = promote_precision(outputs).movedim(-1, 0).contiguous()
    return (0.1 * outputs).tanh() * (MAX_GAIN * has_vocals)
