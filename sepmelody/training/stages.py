"""The two training stages: the prior with its refiners, and then the mask fusion."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from sepmelody.dsp.clips import Clips
from sepmelody.dsp.high_band import compute_high_band_features, compute_high_band_spectra
from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.models import wiener_mask
from sepmelody.prior.cascade import ConvBlock
from sepmelody.prior.features import HOP, Features, build_pitch_grid, compute_features, is_stereo
from sepmelody.prior.fusion import FusionInputs
from sepmelody.prior.network import Prediction, PriorNetwork
from sepmelody.prior.refiner import GatedConvBlock
from sepmelody.prior.unet import ResidualConvBlock
from sepmelody.prior.weights import Weights
from sepmelody.separation.source_filter import SourceFilter
from sepmelody.settings import TrainSettings
from sepmelody.training.augmentation.renderer import DynamicMixingDataset, MixtureBatch
from sepmelody.training.loop import Metrics, Stage
from sepmelody.training.losses import Loss, Targets, compute_refiner_loss, compute_waveform_loss
from sepmelody.training.recordings import SAMPLE_RATE

type Datasets = tuple[DynamicMixingDataset, DynamicMixingDataset]  # training and validation

VALIDATION_BATCH_COUNT = 5
_FUSION_CLIP_FRAMES = 400  # EM needs more context than the prior
_FUSION_VALIDATION_CLIP_COUNT = 24


def create_prior_stage(
    weights: Weights, loss: Loss, datasets: Datasets, settings: TrainSettings
) -> Stage:
    """Return the stage that trains the prior on ``loss``, and its refiners on their own loss."""
    prior, networks, (training, validation) = weights.prior, weights.trained_jointly, datasets
    device_type = training.sample_buffer.device.type
    autocast = partial(torch.autocast, device_type, torch.bfloat16, enabled=settings.bfloat16)
    if settings.compile:  # block by block, because torch.compile does not trace an LSTM
        torch._dynamo.config.recompile_limit = 128  # one for each shape and dilation
        for layer in networks.modules():
            if isinstance(layer, ResidualConvBlock | GatedConvBlock | ConvBlock):
                layer.compile(dynamic=False)

    def run_forward_pass(batch: MixtureBatch) -> tuple[Tensor, Prediction, Targets]:
        features = compute_batch_features(batch)
        with autocast():
            prediction = prior(features)
        targets = Targets.from_batch(batch)
        total = loss(prediction, targets)
        if isinstance(prior, PriorNetwork) and prediction.mask is not None:
            with autocast():
                refiners = prior.refiner, weights.cascade
                total = total + compute_refiner_loss(*refiners, prediction, targets, batch)
        return total, prediction, targets

    def compute_validation_metrics() -> Metrics:
        batches = validation.iter_batches(range(VALIDATION_BATCH_COUNT))
        rows = [_compute_metrics(*run_forward_pass(batch)) for batch in batches]
        return {name: float(torch.cat([row[name] for row in rows]).mean()) for name in rows[0]}

    return Stage(
        name="prior",
        network=networks,
        step_count=settings.steps,
        iter_batches=partial(training.iter_batches, worker_count=settings.workers),
        compute_loss=lambda batch: run_forward_pass(batch)[0],
        compute_metrics=compute_validation_metrics,
        use_cuda_graph=settings.compile and device_type == "cuda",
    )


def compute_batch_features(batch: MixtureBatch) -> Features:
    spectra = compute_high_band_spectra(batch.wideband_mixture, SAMPLE_RATE)
    high_band = compute_high_band_features(spectra, SAMPLE_RATE)
    valid = torch.ones_like(batch.f0_hz)
    return compute_features(batch.mixture, high_band, valid, is_stereo(batch.mixture))


def _compute_metrics(loss: Tensor, prediction: Prediction, targets: Targets) -> dict[str, Tensor]:
    """Return each metric's values for the clips or frames on which it is defined."""
    assert prediction.mask is not None
    voiced, is_labeled = targets.f0_hz > 0, ~targets.f0_hz.isnan()
    midi = build_pitch_grid().to(voiced.device)[prediction.pitch[..., :-1].argmax(-1)]
    predicted_voiced = prediction.pitch.softmax(-1)[..., -1] < 0.5
    error = targets.mask.compute_error(prediction.mask.sigmoid())
    return {
        "validation_loss": loss[None],
        "sdr": 10 * (targets.mask.vocal_power.sum((1, 2)) / error).log10()[voiced.any(-1)],
        "raw_pitch_accuracy": ((midi - hz_to_midi(targets.f0_hz)).abs() < 0.5)[voiced].float(),
        "voicing_accuracy": (predicted_voiced == voiced)[is_labeled].float(),
    }


class _FusionExample(NamedTuple):
    features: Tensor  # (batch, frames, BANDS, 3)
    mixture: Tensor  # (batch, 2, samples)
    vocals: Tensor

    @classmethod
    @torch.no_grad()
    def from_batch(cls, batch: MixtureBatch, model: SourceFilter) -> Self:
        """Run the prior and EM, but no refiner. The result is float16, since it is cached."""
        clips = Clips.of(batch.mixture, model)
        prior = model.guess(clips)
        assert prior.mask is not None
        is_vocal = model.segmenter(clips, prior)
        fit, _ = model.fit(clips, prior, is_vocal, model.state_prior(prior, is_vocal))
        wiener = wiener_mask(fit.parameters, fit.posterior)
        inputs = FusionInputs.from_masks(clips.power, prior.mask, wiener, clips.valid)
        return cls(inputs.compute_features().half(), batch.mixture.half(), batch.vocals.half())

    def slice_frames(self, start: int, stop: int) -> _FusionExample:
        mixture, vocals = (signal[..., start * HOP : stop * HOP - 1] for signal in self[1:])
        return _FusionExample(self.features[:, start:stop], mixture, vocals)


def _collate_examples(examples: Iterable[_FusionExample]) -> _FusionExample:
    return _FusionExample(*(torch.cat(tensors).float() for tensors in zip(*examples, strict=True)))


def create_fusion_stage(
    fusion: nn.Module, model: SourceFilter, datasets: Datasets, settings: TrainSettings
) -> Stage:
    """Return the stage that trains ``fusion`` on the masks that ``model`` estimates."""
    training, validation = (
        DynamicMixingDataset(d.sources, d.sample_buffer, (*d.seed, 1), 1, _FUSION_CLIP_FRAMES)
        for d in datasets
    )
    frame_count = min(settings.frames, _FUSION_CLIP_FRAMES)

    @cache  # EM costs far more than an optimizer step, so each clip is reused
    def compute_example(dataset: DynamicMixingDataset, index: int) -> _FusionExample:
        return _FusionExample.from_batch(next(dataset.iter_batches([index])), model)

    def iter_batches(steps: range) -> Iterator[_FusionExample]:
        for step in steps:
            rng = np.random.default_rng([settings.seed, step])
            indices = rng.integers(settings.fusion_clips, size=settings.batch).tolist()
            starts = rng.integers(_FUSION_CLIP_FRAMES - frame_count + 1, size=settings.batch)
            yield _collate_examples(
                compute_example(training, index).slice_frames(start, start + frame_count)
                for index, start in zip(indices, starts, strict=True)
            )

    def compute_loss(batch: _FusionExample) -> Tensor:
        return compute_waveform_loss(fusion(batch.features), batch.mixture, batch.vocals)

    def validate_fusion() -> Metrics:
        clip_count = min(_FUSION_VALIDATION_CLIP_COUNT, settings.fusion_clips)
        batch = _collate_examples(compute_example(validation, index) for index in range(clip_count))
        baseline = compute_waveform_loss(4 * batch.features[..., 0], batch.mixture, batch.vocals)
        return {"validation_loss": float(compute_loss(batch)), "prior_alone": float(baseline)}

    step_count = settings.fusion_steps
    return Stage("fusion", fusion, step_count, iter_batches, compute_loss, validate_fusion)
