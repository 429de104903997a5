"""The prior network, which predicts a coarse mask, then the pitch, then the final masks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sepmelody.dsp.autograd import promote_precision
from sepmelody.dsp.blocks import split_frames
from sepmelody.dsp.filterbanks import build_triangular_filterbank
from sepmelody.dsp.high_band import HIGH_BAND_COUNT
from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.prior import features as grid
from sepmelody.prior.interface import impose_pitch
from sepmelody.prior.refiner import PhaseRefiner
from sepmelody.prior.unet import UNet, create_zero_linear, fold_positions, unfold_positions

# The half-integer harmonics expose octave errors.
_HARMONICS = (0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 7, 8, 9, 10, 11, 12, 14)
_CUE_COUNT = 4  # output channels of the coarse stage; the first is its mask logit
_UNVOICED_LOGIT = math.log(160)  # constant, so the pitch logits also encode the voicing
_TOP_BANDS = slice(282, 314)  # 5.6 to 7.6 kHz, whose mask initializes the high-band mask


class Prediction(NamedTuple):
    """Logits, with time before frequency."""

    pitch: Tensor  # (batch, frames, pitches + 1); the last state is unvoiced
    rough_mask: Tensor  # (batch, frames, BANDS): the coarse mask
    mask: Tensor | None  # (batch, frames, BANDS); None unless `with_mask`
    treble: Tensor | None  # (batch, frames, HIGH_BAND_COUNT): the high-band mask; likewise


class HarmonicStack(nn.Module):
    """Maps (batch, frames, BANDS, input_size) to (batch, frames, pitches, output_size).

    On a log-frequency axis each harmonic is a fixed shift, so all pitches share their weights.
    """

    to_log: Tensor
    taps: Tensor

    def __init__(self, input_size: int, output_size: int, pitches: int) -> None:
        super().__init__()
        self.pitches = pitches
        per_octave = 12 * grid.STEPS_PER_SEMITONE
        shifts = torch.tensor([round(per_octave * math.log2(2 * h)) for h in _HARMONICS])
        steps = torch.arange(pitches + int(shifts[-1]))
        centers = midi_to_hz(grid.LOWEST_MIDI - 12 + steps / grid.STEPS_PER_SEMITONE)
        filterbank = _build_log_filterbank(centers, 2 ** (1 / per_octave) - 1)
        self.register_buffer("to_log", filterbank, False)
        rows = shifts[:, None, None] + steps[:pitches]
        taps = rows * input_size + torch.arange(input_size)[:, None]
        self.register_buffer("taps", taps.flatten(), False)
        self.mix = nn.Linear(len(_HARMONICS) * input_size, output_size, bias=False)

    def forward(self, bands: Tensor) -> Tensor:
        # The stack is far larger than its input or output, so it is built in blocks.
        blocks = split_frames(bands.shape[1], len(bands) * len(self.taps) // 4, bands.device)
        return torch.cat([self._project_block(bands[:, block]) for block in blocks], 1)

    def _project_block(self, bands: Tensor) -> Tensor:
        batch_size, frame_count, _, input_size = bands.shape
        # With frequency first, the projection is one matmul and each tap one contiguous row.
        on_log_axis = self.to_log @ bands.permute(2, 3, 0, 1).reshape(grid.BANDS, -1)
        stacked = on_log_axis.view(-1, batch_size * frame_count).index_select(0, self.taps)
        mixed = self.mix(stacked.view(len(_HARMONICS) * input_size, -1).T)
        return mixed.view(self.pitches, batch_size, frame_count, -1).permute(1, 2, 0, 3)


def _get_bin_frequencies() -> Tensor:
    return torch.fft.rfftfreq(grid.WINDOW, 1 / grid.SAMPLE_RATE)


def _build_log_filterbank(centers: Tensor, relative_width: float) -> Tensor:
    """Return (len(centers), BANDS) weights that interpolate narrow bands and average wide ones."""
    bands = grid.bins_to_bands(_get_bin_frequencies())
    width = torch.maximum(centers[:, None] * relative_width, torch.gradient(bands)[0])
    weights = build_triangular_filterbank(bands, centers, width)
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-6)


def _build_pitch_templates(pitches: int) -> Tensor:
    """Return (pitches, BANDS * 2): each pitch's harmonic comb and its 1 / sqrt(h) envelope."""
    f0 = midi_to_hz(grid.build_pitch_grid(pitches))[:, None]
    hz = _get_bin_frequencies()
    harmonic = (hz / f0).round().clamp_min(1)
    width = 14 + 0.006 * hz
    comb = 2 * torch.exp(-0.5 * ((hz - harmonic * f0) / width) ** 2)
    envelope = (hz > 0.7 * f0) * (2 / harmonic.sqrt())
    return torch.stack([grid.bins_to_bands(comb), grid.bins_to_bands(envelope)], -1).flatten(-2)


class PriorNetwork(nn.Module):
    """Four U-Nets in series: coarse mask, lead vocal pitch, mask, and high-band mask.

    ``width`` scales every layer, and ``depth`` is the number of LSTM pairs in a U-Net. The
    ``refiner`` is not part of ``forward``: its input is the masked vocals. Attribute names are
    the tensor keys of weights files: ``rough`` is the coarse stage and ``treble`` the high band.
    """

    templates: Tensor

    def __init__(self, width: int = 32, depth: int = 2, pitches: int = grid.PITCHES) -> None:
        super().__init__()
        self.width, self.depth, self.pitches = width, depth, pitches
        self.rough_in = nn.Linear(4 * grid.SPECTRUM_FEATURES, width)
        self.rough_stereo = create_zero_linear(4 * grid.STEREO_FEATURES, width)
        self.rough = UNet(grid.BANDS // 4, width, 2 * width, 5 * width, depth)
        self.rough_out = nn.Linear(width, 4 * _CUE_COUNT)
        self.pitch_in = HarmonicStack(_CUE_COUNT + 2, width, pitches)
        self.pitch = UNet(pitches, width, 3 * width // 2, 4 * width, depth // 2)
        self.pitch_out = nn.Linear(width, 1)
        self.others_out = nn.Linear(width, 2)
        self.mask_in = nn.Linear(2 * (grid.SPECTRUM_FEATURES + _CUE_COUNT + 2), width)
        self.mask_extra = create_zero_linear(2 * (grid.STEREO_FEATURES + 4), width)
        self.mask = UNet(grid.BANDS // 2, width, 2 * width, 5 * width, depth)
        self.mask_out = nn.Linear(width, 2)
        self.treble_in = nn.Linear(grid.HIGH_BAND_FEATURES + 1 + width, width)
        self.treble = UNet(HIGH_BAND_COUNT, width, 3 * width // 2, 2 * width)
        self.treble_out = create_zero_linear(width, 1)
        self.refiner = PhaseRefiner()
        self.register_buffer("templates", _build_pitch_templates(pitches), False)

    def forward(
        self,
        features: grid.Features,
        valid: Tensor | None = None,
        *,
        with_mask: bool = True,
        known_f0: Tensor | None = None,
    ) -> Prediction:
        """``valid`` and ``known_f0`` are (batch, frames). ``with_mask=False`` skips two U-Nets."""
        inputs = self.rough_in(fold_positions(features.spectrum, 4))
        inputs = inputs + self.rough_stereo(fold_positions(features.stereo, 4))
        cues = unfold_positions(self.rough_out(self.rough(inputs, valid)), 4)
        spectrum, stereo, high_band = (values.to(cues.dtype) for values in features)
        coarse_mask, peaks, partials = cues[..., 0], spectrum[..., 1], spectrum[..., -1]
        cues = torch.cat([(coarse_mask.sigmoid() * peaks * 2)[..., None], cues[..., 1:]], -1)

        stacked = self.pitch_in(torch.cat([cues, peaks[..., None], partials[..., None]], -1))
        pitch_features = self.pitch(stacked, valid)
        salience = promote_precision(self.pitch_out(pitch_features)[..., 0])
        pitch = nn.functional.pad(salience, (0, 1), value=_UNVOICED_LOGIT)
        if not with_mask:
            return Prediction(pitch, promote_precision(coarse_mask), None, None)

        posterior = pitch.softmax(-1)
        if known_f0 is not None:
            posterior = impose_pitch(posterior, known_f0, grid.build_pitch_grid(self.pitches))
        # Two more combs, trained only through the mask loss, can model harmonies or instruments.
        others = (self.others_out(pitch_features) - 4).sigmoid().unbind(-1)
        lead, *combs = (
            (weights @ self.templates).unflatten(-1, (grid.BANDS, 2))
            for weights in (posterior[..., :-1], *(activation / 3 for activation in others))
        )
        inputs = self.mask_in(fold_positions(torch.cat([spectrum, cues, lead], -1), 2))
        inputs = inputs + self.mask_extra(fold_positions(torch.cat([stereo, *combs], -1), 2))
        band_features = self.mask(inputs, valid)
        mask = promote_precision(coarse_mask + self.mask_out(band_features).flatten(-2))

        # The high-band mask is a residual to the weighted mean of the mask just below that band.
        weights = (4 * features.spectrum[:, :, _TOP_BANDS, 0]).softmax(-1)
        logit = (weights * mask[..., _TOP_BANDS].sigmoid()).sum(-1, keepdim=True).logit(1e-4)
        initial = (logit / 4).to(high_band.dtype)[..., None].expand(-1, -1, HIGH_BAND_COUNT, 1)
        inputs = torch.cat([high_band, initial, band_features[:, :, -HIGH_BAND_COUNT:]], -1)
        high_mask = logit + self.treble_out(self.treble(self.treble_in(inputs), valid))[..., 0]
        return Prediction(pitch, promote_precision(coarse_mask), mask, high_mask)
