"""Inference with the trained networks: in bounded blocks, and on any analysis grid."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool1d, pad

from sepmelody.dsp.autograd import clone_if_tracked
from sepmelody.dsp.blocks import iter_context_slices
from sepmelody.dsp.clips import Clips
from sepmelody.dsp.high_band import HIGH_BAND_COUNT
from sepmelody.dsp.sequences import find_runs
from sepmelody.dsp.stft import make_length_mask, stft
from sepmelody.prior import features, grid_conversion
from sepmelody.prior.cascade import HIGH_BAND_HZ, RefinerCascade
from sepmelody.prior.features import HOP, SAMPLE_RATE, WINDOW, bands_to_bins
from sepmelody.prior.fusion import FusionInputs, UNetFusionV1
from sepmelody.prior.grid_conversion import convert_frames, convert_spectrogram, resample_batch
from sepmelody.prior.interface import Guess, PitchPrior
from sepmelody.prior.network import PriorNetwork
from sepmelody.prior.refiner import REFINER_BIN_COUNT
from sepmelody.prior.weights import Weights, load_weights
from sepmelody.runtime.device import has_native_bfloat16
from sepmelody.settings import QUALITIES, check_choices, check_flags

# Block length and context on each side, in frames.
_PRIOR_BLOCKS, _FUSION_BLOCKS, _REFINER_BLOCKS = (2048, 144), (800, 64), (1024, 64)
_MAX_BUCKETED_FRAMES, _BUCKET_FRAMES = 800, 32
_CASCADE_BLOCK_S = 12.0
_CASCADE_CONTEXT_S = 0.64
_ACTIVITY_HOP_S = 0.01


class LearnedStage:
    """Base class of the stages that run a network from a weights file."""

    weights: str | None
    bfloat16: bool | None
    network: nn.Module | None
    _bound_networks: Weights | None = None  # not a dataclass field, so it is not a setting

    def __post_init__(self) -> None:
        check_flags(self)

    def load_networks(self, device: torch.device) -> Weights:
        return self._bound_networks or load_weights(self.weights, device, self.network)

    def bind_networks(self, networks: Weights) -> Self:
        """Return a copy that runs ``networks``, in bfloat16 only if ``bfloat16`` is True."""
        stage = copy(self)
        vars(stage).update(_bound_networks=networks, bfloat16=bool(self.bfloat16))
        return stage

    def _autocast(self, device: torch.device) -> AbstractContextManager[object]:
        enabled = has_native_bfloat16(device) if self.bfloat16 is None else self.bfloat16
        return torch.autocast(device.type, torch.bfloat16) if enabled else nullcontext()


@dataclass(frozen=True)
class LearnedPrior(LearnedStage):
    """Predicts the pitch of the lead vocal, and the mask of all vocals."""

    weights: str | None = None  # a file from `sepmelody train`; None selects the shipped weights
    mask: bool = True  # False predicts only the pitch
    evidence_limit: float | None = 0.0  # EM uses the same frames, so it would count them twice
    bfloat16: bool | None = None  # None enables it on CPUs with native support
    network: nn.Module | None = None  # required if `weights` is for a custom architecture

    def __call__(self, clips: Clips) -> Guess:
        network = self.load_networks(clips.audio.device).prior
        native = grid_conversion.convert_to_native_grid(clips)
        stereo = features.is_stereo(native.audio)
        high_band = _get_high_band_features(clips, native)
        blocks = []
        for window, core in iter_context_slices(native.frames, *_PRIOR_BLOCKS):
            audio = native.audio[..., window.start * HOP : window.stop * HOP - 1]
            valid = native.valid[:, window]
            inputs = features.compute_features(audio, high_band[:, window], valid, stereo)
            inputs = features.Features(*map(_pad_to_bucket, inputs))
            f0_hz = None if native.known_f0 is None else _pad_to_bucket(native.known_f0[:, window])
            padded_valid = _get_valid(native, window)
            with self._autocast(audio.device):
                logits = network(inputs, padded_valid, with_mask=self.mask, known_f0=f0_hz)
            outputs = [logits.pitch.softmax(-1)]
            if self.mask:
                outputs += [bands_to_bins(logits.mask.sigmoid()), logits.treble.sigmoid()]
            blocks.append([output[:, core] for output in outputs])
        pitch, *masks = (torch.cat(outputs, 1).mT for outputs in zip(*blocks, strict=True))
        pitch = grid_conversion.convert_pitches(convert_frames(pitch, native, clips), clips.grid)
        if not masks:
            return Guess(pitch, evidence_limit=self.evidence_limit)
        mask = convert_spectrogram(masks[0], native, clips)
        return Guess(pitch, mask, self.evidence_limit, convert_frames(masks[1], native, clips))


@dataclass(frozen=True)
class _OutputStage(LearnedStage):
    weights: str | None = None
    bfloat16: bool | None = None
    network: nn.Module | None = None

    @classmethod
    def from_prior(cls, prior: PitchPrior, **options: Any) -> Self:
        """Use the weights of ``prior`` if it is learned, and otherwise the shipped weights."""
        source = prior if isinstance(prior, LearnedPrior) else LearnedPrior()
        return cls(source.weights, source.bfloat16, source.network, **options)


@dataclass(frozen=True)
class LearnedFusion(_OutputStage):
    """Combines the prior's mask, the Wiener mask and a repetition estimate into the final mask."""

    def __call__(
        self, clips: Clips, prior_mask: Tensor, wiener_mask: Tensor, accompaniment_variance: Tensor
    ) -> Tensor:
        network = self.load_networks(clips.audio.device).fusion
        native = grid_conversion.convert_to_native_grid(clips)
        if is_v1 := isinstance(network, UNetFusionV1):
            inputs = FusionInputs(clips.power, prior_mask, wiener_mask, accompaniment_variance)
        else:
            inputs = FusionInputs.from_masks(clips.power, prior_mask, wiener_mask, clips.valid)
        inputs = FusionInputs(*(convert_spectrogram(values, clips, native) for values in inputs))
        blocks = []
        for window, core in iter_context_slices(native.frames, *_FUSION_BLOCKS):
            if is_v1:
                block = inputs.compute_v1_features(window, native.valid[:, window])
            else:
                block = inputs.compute_features(window)
            with self._autocast(block.device):
                logits = network(_pad_to_bucket(block), _get_valid(native, window))
            blocks.append(bands_to_bins(logits[:, core].sigmoid()))
        return convert_spectrogram(torch.cat(blocks, 1).mT, native, clips)


@dataclass(frozen=True)
class LearnedRefiner(_OutputStage):
    """Corrects the phase and magnitude of masked vocals. ``quality="fast"`` skips the cascade."""

    quality: str = "best"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choices(self, quality=QUALITIES)

    def __call__(self, clips: Clips, vocals: Tensor) -> Tensor:
        """Return the refined ``vocals`` (batch, channels, samples), at the rate of ``clips``."""
        network = self.load_networks(vocals.device).prior
        if not isinstance(network, PriorNetwork):
            return vocals
        native = grid_conversion.convert_to_native_grid(clips)
        rate = clips.grid.sample_rate
        scale = clips.scale if native is clips else clips.scale * native.scale
        normalized = resample_batch(vocals, rate, SAMPLE_RATE, native.audio.shape[-1])
        normalized = normalized / (scale + 1e-20)
        correction = native.to_audio(self._predict_correction(network.refiner, native, normalized))
        if (cascade := self._load_cascade(vocals.device)) is not None:
            normalized += correction / (native.scale + 1e-20)
            correction = clone_if_tracked(correction)
            for row, length in enumerate(native.lengths.tolist()):
                mixture = native.audio[row, :, :length]
                refined = initial = normalized[row, :, :length]
                for stage in cascade.low_band:
                    refined = self._refine_active_spans(stage, mixture, refined, SAMPLE_RATE)
                correction[row, :, :length] += (refined - initial) * native.scale[row]
        if native is not clips:
            correction = resample_batch(correction, SAMPLE_RATE, rate, vocals.shape[-1])
            correction *= clips.scale * make_length_mask(clips.lengths, vocals.shape[-1])[:, None]
        return correction.add_(vocals)

    def refine_high_band(
        self, mixture: Tensor, vocals: Tensor, sample_rate: int, device: torch.device
    ) -> Tensor:
        """Refine ``vocals`` above 3.2 kHz on ``device``. Tensors are (channels, samples)."""
        if sample_rate <= 2 * HIGH_BAND_HZ or (cascade := self._load_cascade(device)) is None:
            return vocals
        stage = partial(cascade.high_band, sample_rate=sample_rate)
        centered = (mixture - mixture.mean(-1, keepdim=True)).to(device)
        refined = self._refine_active_spans(stage, centered, vocals.to(device), sample_rate)
        return refined.to(vocals.device)

    def _load_cascade(self, device: torch.device) -> RefinerCascade | None:
        return self.load_networks(device).cascade if self.quality == "best" else None

    def _predict_correction(self, refiner: nn.Module, native: Clips, vocals: Tensor) -> Tensor:
        """Return the first refiner's correction, as spectra (batch, channels, bins, frames)."""
        signals = (native.spectra, stft(vocals, WINDOW, HOP))
        spectra = [x[..., :REFINER_BIN_COUNT, :].movedim(-1, 1) for x in signals]
        blocks = []
        for window, core in iter_context_slices(native.frames, *_REFINER_BLOCKS):
            inputs = [_pad_to_bucket(x[:, window]).transpose(1, 2) for x in spectra]
            with self._autocast(vocals.device):
                blocks.append(refiner(*inputs, _get_valid(native, window))[:, :, core])
        return pad(torch.cat(blocks, 2), (0, WINDOW // 2 + 1 - REFINER_BIN_COUNT)).mT

    def _refine_active_spans(
        self, stage: Callable[..., Tensor], mixture: Tensor, vocals: Tensor, sample_rate: int
    ) -> Tensor:
        """Apply ``stage(mixture, vocals)`` to (channels, samples), except in digital silence."""
        if not (sample_count := vocals.shape[-1]):
            return vocals
        hop = round(_ACTIVITY_HOP_S * sample_rate)
        context = round(_CASCADE_CONTEXT_S * sample_rate)
        is_active = max_pool1d(vocals.abs().amax(0)[None], hop, ceil_mode=True)[0] > 0
        spans = (hop * find_runs(is_active.cpu().numpy())).clip(max=sample_count)
        # Spans whose contexts would overlap are cheaper to process as one.
        is_merged = np.flatnonzero(spans[1:, 0] - spans[:-1, 1] < 2 * context)
        starts, stops = np.delete(spans[:, 0], is_merged + 1), np.delete(spans[:, 1], is_merged)
        correction = torch.zeros_like(vocals)
        for span_start, span_stop in zip(starts, stops, strict=True):
            block_count = math.ceil((span_stop - span_start) / (_CASCADE_BLOCK_S * sample_rate))
            edges = np.linspace(span_start, span_stop, block_count + 1).round().astype(int)
            for start, stop in pairwise(edges.tolist()):
                window = slice(max(start - context, 0), stop + context)
                with self._autocast(vocals.device):
                    refined = stage(mixture[None, :, window], vocals[None, :, window])[0]
                core = slice(start - window.start, stop - window.start)
                correction[:, start:stop] = refined[:, core] - vocals[:, start:stop]
        return correction.mul_(_build_activity_gate(is_active, hop)[:sample_count]).add_(vocals)


def _build_activity_gate(is_active: Tensor, hop: int) -> Tensor:
    """Return a gain (frames * hop) that is 0 in inactive frames and ramps up in adjacent ones."""
    padded = torch.cat([is_active[:1], is_active, is_active[-1:]])
    knots = (padded[:-1] & padded[1:]).float()[:, None]
    return torch.lerp(knots[:-1], knots[1:], torch.arange(hop, device=knots.device) / hop).flatten()


def _get_high_band_features(clips: Clips, native: Clips) -> Tensor:
    """Return (batch, frames, HIGH_BAND_COUNT, 3) on the frames and at the level of ``native``."""
    if clips.high_band is None:
        return clips.audio.new_zeros(()).expand(*native.valid.shape, HIGH_BAND_COUNT, 3)
    powers = convert_frames(clips.high_band, clips, native).mT.unflatten(-1, (HIGH_BAND_COUNT, 3))
    return powers if native is clips else powers / native.scale[..., None].clamp_min(1e-6) ** 2


def _pad_to_bucket(values: Tensor) -> Tensor:
    """Pad a short (batch, frames, ...) to a multiple of ``_BUCKET_FRAMES``.

    Convolutions are compiled for each input length, which takes longer than running a short clip.
    """
    padding = -values.shape[1] % _BUCKET_FRAMES if values.shape[1] < _MAX_BUCKETED_FRAMES else 0
    return pad(values, (0, 0) * (values.ndim - 2) + (0, padding)) if padding else values


def _get_valid(clips: Clips, window: slice) -> Tensor | None:
    """Return the frame mask of ``window`` after :func:`_pad_to_bucket`, or None if all is valid."""
    valid = _pad_to_bucket(clips.valid[:, window])
    return valid if clips.padded or valid.shape[1] > window.stop - window.start else None
