"""The building block of the prior network: a U-Net over frequency, dilated over time.

Tensors are (batch, frames, positions, channels), the fastest layout for CPU convolutions, and
``valid`` (batch, frames) is false in padding. Time is never strided, so the output is
shift-equivariant. Attribute names are the tensor keys of weights files, and must not change.
"""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

STRIDE = 4
CONTEXT_DILATIONS = (1, 2, 5, 13, 32)


class ResidualConvBlock(nn.Module):
    """``x + relu(norm(conv(x)))``, with a kernel of 3 frames by ``kernel_width`` positions."""

    def __init__(self, channels: int, dilation: int, kernel_width: int = 3) -> None:
        super().__init__()
        kernel, padding = (3, kernel_width), (dilation, kernel_width // 2)
        self.conv = nn.Conv2d(channels, channels, kernel, 1, padding, (dilation, 1), bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(channels, momentum=0.03)

    def forward(self, features: Tensor, valid: Tensor | None) -> Tensor:
        if valid is not None:  # batch padding must equal the convolution's zero padding
            features = features * valid[:, :, None, None]
        update: Tensor = self.norm(self._convolve_features(features)).relu_()
        update = update.permute(0, 2, 3, 1)
        return features + update if update.requires_grad else update.add_(features)

    def _convolve_features(self, features: Tensor) -> Tensor:
        if features.shape[2] > 1:
            return self.conv(features.permute(0, 3, 1, 2))
        # Along time only, one matrix product is five times faster than oneDNN's convolution.
        frame_count, dilation = features.shape[1], self.conv.dilation[0]
        padded = nn.functional.pad(features, (0, 0, 0, 0, dilation, dilation))
        taps = torch.cat([padded.narrow(1, tap * dilation, frame_count) for tap in range(3)], -1)
        weight = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        return nn.functional.linear(taps, weight, self.conv.bias).permute(0, 3, 1, 2)

    def fold_norm(self) -> None:
        """Merge the batch norm into the convolution, for inference."""
        assert isinstance(self.norm, nn.BatchNorm2d)
        self.conv = nn.utils.fuse_conv_bn_eval(self.conv, self.norm)
        self.norm = nn.Identity()


def fold_positions(features: Tensor, size: int) -> Tensor:
    """Reshape each ``size`` consecutive positions into the channel axis."""
    return features.reshape(*features.shape[:2], features.shape[2] // size, -1)


def unfold_positions(features: Tensor, size: int) -> Tensor:
    """Invert :func:`fold_positions`."""
    return features.reshape(*features.shape[:2], features.shape[2] * size, -1)


def create_zero_linear(input_size: int, output_size: int) -> nn.Linear:
    """Return a zero-initialized layer, which can be added without changing a network's output."""
    layer = nn.Linear(input_size, output_size, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


class ResidualLSTM(nn.Module):
    """``x + linear(lstm(norm(x)))``, bidirectional along time or along frequency."""

    def __init__(self, channels: int, *, along_time: bool) -> None:
        super().__init__()
        self.along_time = along_time
        self.norm = nn.LayerNorm(channels)
        # Without a bias, zero padding leaves the state at zero.
        self.lstm = nn.LSTM(channels, channels // 2, bias=False, bidirectional=True)
        self.out = nn.Linear(channels, channels)

    def forward(self, features: Tensor, valid: Tensor | None) -> Tensor:
        inputs = self.norm(features)
        if valid is not None:
            inputs = inputs * valid[:, :, None, None]
        axis = 1 if self.along_time else 2
        steps = inputs.movedim(axis, 0)
        # On CUDA, autocast always runs an LSTM in float16, in which gradients underflow.
        with torch.autocast("cuda", enabled=False) if steps.is_cuda else nullcontext():
            states = self.lstm(steps.flatten(1, 2))[0]
        return features + self.out(states).view(steps.shape).movedim(0, axis)


class DualPathRNN(nn.Module):
    """A residual stack of ``depth`` LSTM pairs: along time in each band, then across bands."""

    def __init__(self, band_count: int, input_size: int, channels: int, depth: int) -> None:
        super().__init__()
        self.read = nn.Linear(input_size, channels)
        self.position = nn.Embedding(band_count, channels)
        nn.init.normal_(self.position.weight, std=0.3)
        self.layers = nn.ModuleList(
            ResidualLSTM(channels, along_time=index % 2 == 0) for index in range(2 * depth)
        )
        self.write = create_zero_linear(channels, input_size)

    def forward(self, features: Tensor, valid: Tensor | None) -> Tensor:
        hidden = self.read(features)
        hidden = hidden + self.position.weight.to(hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, valid)
        return features + self.write(hidden)


class UNet(nn.Module):
    """Maps (batch, frames, positions, fine) to the same shape.

    It has three levels: each position with ``fine`` channels, groups of four with ``coarse``, and
    the whole frame with ``context``. Their receptive field is about 1.2 s on each side. A
    :class:`DualPathRNN` of ``depth`` LSTM pairs extends it to the whole input.
    """

    def __init__(
        self, positions: int, fine: int, coarse: int, context: int, depth: int = 0
    ) -> None:
        super().__init__()
        self.band_count = positions // STRIDE**2
        summary = coarse // 2  # channels per band
        self.position = nn.Embedding(positions, fine)
        nn.init.normal_(self.position.weight, std=0.02)
        self.fine_in, self.fine_out = ResidualConvBlock(fine, 1), ResidualConvBlock(fine, 1)
        self.coarse_in, self.coarse_out = ResidualConvBlock(coarse, 2), ResidualConvBlock(coarse, 4)
        self.context = nn.ModuleList(
            ResidualConvBlock(context, d, kernel_width=1) for d in CONTEXT_DILATIONS
        )
        self.to_coarse = nn.Linear(fine * STRIDE, coarse)
        self.to_summary = nn.Linear(coarse * STRIDE, summary)
        self.to_context = nn.Linear(summary * self.band_count, context)
        self.from_context = nn.Linear(context, summary * self.band_count)
        self.from_summary = nn.Linear(summary, coarse * STRIDE)
        self.from_coarse = nn.Linear(coarse, fine * STRIDE)
        self.memory = (
            DualPathRNN(self.band_count, coarse * STRIDE, 2 * coarse, depth) if depth else None
        )

    def forward(self, features: Tensor, valid: Tensor | None) -> Tensor:
        fine = self.fine_in(features + self.position.weight.to(features.dtype), valid)
        coarse = self.coarse_in(self.to_coarse(fold_positions(fine, STRIDE)).relu_(), valid)
        summary = self.to_summary(fold_positions(coarse, STRIDE)).relu_()
        context = self.to_context(fold_positions(summary, self.band_count))
        for layer in self.context:
            context = layer(context, valid)
        summary = (summary + unfold_positions(self.from_context(context), self.band_count)).relu_()
        bands = self.from_summary(summary).add_(fold_positions(coarse, STRIDE))
        if self.memory is not None:
            bands = self.memory(bands, valid)
        coarse = self.coarse_out(unfold_positions(bands, STRIDE), valid)
        output: Tensor = self.fine_out(
            unfold_positions(self.from_coarse(coarse), STRIDE).add_(fine), valid
        )
        return output
