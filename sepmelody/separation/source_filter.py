"""The source-filter separator: pitch prior, EM, mask fusion and refiner."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from logging import getLogger
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from sepmelody import models
from sepmelody.dsp.clips import Clips, frequencies, pitch_axis
from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.errors import SettingsError
from sepmelody.melody.segments import Segmenter, VoicingSegmenter, frames_to_segments
from sepmelody.melody.track import read_melody_from
from sepmelody.models.em import Callback, EStep, MStep
from sepmelody.models.parameters import Axes
from sepmelody.models.pruning import FINE_STEPS, Candidates, limit_evidence, prune, spread_posterior
from sepmelody.prior.harmonic import HarmonicPrior
from sepmelody.prior.interface import Guess, PitchPrior, impose_pitch, validate_prior_output
from sepmelody.prior.learned import LearnedFusion, LearnedPrior, LearnedRefiner, LearnedStage
from sepmelody.prior.weights import resolve_weights_path
from sepmelody.runtime.batch_executor import run_on_device
from sepmelody.separation import batching
from sepmelody.separation.band_split import merge_bands
from sepmelody.separation.batching import ClipResult, MaskEstimate, PreparedClip, Refiner
from sepmelody.separation.interface import Chunk, Estimate, Needs
from sepmelody.separation.module import SourceFilterModule
from sepmelody.separation.presets import PRESETS
from sepmelody.settings import GridSettings, ModelSettings
from sepmelody.types import Audio, Melody, PathName, Segment

log = getLogger(__name__)
_MIN_CONTEXT_S = 4.0
_MIN_FIT_S = 24.0  # shorter input has too few vocal notes to estimate the spatial covariances
_CALLABLE_FIELDS = (
    "glottal_source filter_basis pitch_prior segmenter transitions e_step m_step fusion refiner"
).split()


class MaskFusion(Protocol):
    """Maps two masks and the accompaniment variance, all (batch, bins, frames), to a mask."""

    def __call__(
        self, clips: Clips, prior_mask: Tensor, wiener_mask: Tensor, accompaniment: Tensor, /
    ) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class SourceFilter(ModelSettings):
    """The model's settings and replaceable components, which docs/settings.md lists.

    >>> model = SourceFilter(rank=20, glottal_source=models.KLGLOTT88(open_quotient=0.6))
    >>> published = SourceFilter.preset("published", filters=8)
    """

    glottal_source: models.GlottalSource = models.KLGLOTT88()
    filter_basis: models.FilterBasis = models.HannBumps()
    pitch_prior: PitchPrior = LearnedPrior()
    segmenter: Segmenter = VoicingSegmenter()
    voice_model: models.SourceModel = models.InstantaneousMixture()
    music_model: models.SourceModel = models.NMF()
    unvoiced_model: models.SourceModel | None = models.Noise()
    transitions: models.Transitions | None = None
    penalties: models.Penalty | Sequence[models.Penalty] | None = None
    e_step: EStep | None = None  # None selects `models.e_step`
    m_step: MStep | None = None  # None selects `models.m_step`
    fusion: MaskFusion | None = None  # None selects `LearnedFusion.from_prior(pitch_prior)`
    refiner: Refiner | None = None  # None selects `LearnedRefiner.from_prior(pitch_prior)`

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.penalties, Sequence):  # a list is not hashable
            object.__setattr__(self, "penalties", tuple(self.penalties))
        for name in _CALLABLE_FIELDS:
            if (component := getattr(self, name)) is not None and not callable(component):
                raise SettingsError(f"{name} is {component!r}. Use a callable.")
        for penalty in self.structure.penalties:
            if flag := self.frozen_factors.get(penalty.factor):
                raise SettingsError(f"A penalty on {penalty.factor} requires {flag}=True.")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """Return the preset ``name``, with the fields in ``changes`` overridden."""
        if name not in PRESETS:
            raise SettingsError(f"There is no preset {name!r}. Use {', '.join(PRESETS)}.")
        return cls(**PRESETS[name] | changes)

    def with_weights(self, path: PathName) -> Self:
        """Return a copy whose learned prior uses a weights file from ``sepmelody train``."""
        prior = self.pitch_prior if isinstance(self.pitch_prior, LearnedPrior) else LearnedPrior()
        return replace(self, pitch_prior=replace(prior, weights=str(path)))

    def with_pitch_prior(self, pitch_prior: PitchPrior) -> Self:
        return replace(self, pitch_prior=pitch_prior)

    def with_quality(self, quality: str) -> Self:
        return replace(self, quality=quality)

    def to_module(self, sample_rate: int | None = None) -> SourceFilterModule:
        """Return a differentiable ``nn.Module`` from mixtures (batch, channels, samples) to vocals.

        ``sample_rate`` is that of the mixtures, and defaults to the model's.
        """
        return SourceFilterModule(self, self.sample_rate if sample_rate is None else sample_rate)

    def optimize_for_melody(self) -> Self:
        """Return a copy that skips EM and masking, unless the melody depends on EM."""
        if self.pitch_prior == HarmonicPrior() and self.candidates == 1:  # EM cannot change it
            return replace(self, mask_from="nothing")
        if self.mask_from == "wiener" or not isinstance(self.pitch_prior, LearnedPrior):
            return self
        return replace(self, mask_from="nothing", pitch_prior=replace(self.pitch_prior, mask=False))

    # The pipeline interface: chunks in, estimates out.

    @property
    def needs(self) -> Needs:
        """No sample rate is requested, because the model also filters the high band."""
        frame_s = self.hop / self.sample_rate
        context_s = max(_MIN_CONTEXT_S, (_MIN_FIT_S - self.piece_s) / 2)
        return Needs(piece_s=self.piece_s, context_s=context_s, frame_s=frame_s, thread_safe=True)

    @property
    def weights_paths(self) -> list[Path]:
        paths = (resolve_weights_path(stage.weights) for stage in self.learned_stages.values())
        return list(dict.fromkeys(paths))

    def load_weights(self) -> None:
        for stage in self.learned_stages.values():
            stage.load_networks(torch.device("cpu"))

    def check_annotations(self, segments: Sequence[Segment] | None, pitch: Melody | None) -> None:
        if pitch is not None:
            f0_hz = pitch.f0_hz[pitch.voiced]
            if count := int(((f0_hz < self.fmin) | (f0_hz > self.fmax)).sum()):
                message = "%d supplied pitches lie outside %g to %g Hz, and are estimated instead."
                log.warning(message, count, self.fmin, self.fmax)
        elif segments is None and not self.silent_state:
            log.info("This model expects vocal segments. None were supplied, so it estimates them.")

    def __call__(self, mixture: Audio, /) -> Estimate:
        """Separate ``mixture`` as a single chunk, on the device of its samples."""
        samples = mixture.samples.detach()
        clip = self.prepare(Chunk(Audio(samples.float().cpu(), mixture.sample_rate)))
        return self.finish(clip, self.separate_batch([clip], samples.device)[0])

    def prepare(self, chunk: Chunk) -> PreparedClip:
        return batching.prepare_clip(chunk, self)

    @torch.no_grad()
    def separate_batch(
        self, batch: Sequence[PreparedClip], device: torch.device
    ) -> list[ClipResult]:
        """Estimate the masks and the low-band vocals of clips of any lengths."""
        clips, vocal = batching.collate_clips(batch, self.grid, device)
        estimate = self.analyse(clips, vocal, batch[0].chunk.callback)
        if not (estimate.mask.sum() + estimate.posterior.sum()).isfinite():
            raise SettingsError(f"The model gave NaN or infinity on {device}. Check its settings.")
        vocals = None
        if batch[0].chunk.stems:
            vocals = self.voice(clips, estimate.mask)
            vocals = vocals if estimate.refine is None else estimate.refine(clips, vocals)
        return batching.split_batch(batch, clips, estimate, vocals)

    def finish(self, prepared: PreparedClip, result: ClipResult) -> Estimate:
        """Decode the melody, and reconstruct the vocals at the input sample rate."""
        mixture = prepared.chunk.mixture
        melody = read_melody_from(result.frames.posterior, self)
        segments = frames_to_segments(result.vocal.numpy(), melody.times, mixture.duration)
        vocals = None
        if result.band_estimates is not None:
            vocals = merge_bands(prepared.bands, *result.band_estimates, self, spatial=self.spatial)
            if isinstance(result.refiner, batching.SupportsHighBand):
                vocals = _refine_high_band(result.refiner, mixture, vocals, result.device)
        return Estimate(vocals, None, melody, segments, frames=result.frames, fit=result.fit)

    def separate_waveforms(self, mixtures: Tensor, sample_rate: int) -> Tensor:
        """Return the vocals of (batch, channels, samples), differentiably and on its device."""
        batch = [self.prepare(Chunk(Audio(samples, sample_rate))) for samples in mixtures]
        clips, _ = batching.collate_clips(batch, self.grid, mixtures.device, padded=False)
        estimate = self.analyse(clips)
        low_bands, refiner = self.voice(clips, estimate.mask), estimate.refine
        low_bands = low_bands if refiner is None else refiner(clips, low_bands)
        high_band_masks = batching.compute_high_band_mask(clips, estimate)
        rows = []
        for clip, low_band, mask in zip(batch, low_bands, high_band_masks, strict=True):
            vocals = merge_bands(clip.bands, low_band, mask, self, spatial=self.spatial).samples
            if isinstance(refiner, batching.SupportsHighBand):
                mixture = clip.chunk.mixture.samples
                vocals = refiner.refine_high_band(mixture, vocals, sample_rate, mixture.device)
            rows.append(vocals)
        return torch.stack(rows)

    # The model: batches of clips in, masks out.

    def analyse(
        self, clips: Clips, vocal: Tensor | None = None, callback: Callback | None = None
    ) -> MaskEstimate:
        """Estimate masks and pitch posteriors. ``vocal`` (batch, frames) replaces the segmenter."""
        guess = self.guess(clips)
        vocal = (self.segmenter(clips, guess) if vocal is None else vocal).bool() & clips.audible
        prior = self.state_prior(guess, vocal)
        if self.mask_from == "nothing":
            return MaskEstimate(torch.zeros_like(clips.power), prior, vocal)
        if self.mask_from == "prior":
            if guess.mask is None:
                raise SettingsError('mask_from is "prior", but pitch_prior returned no mask.')
            return MaskEstimate(guess.mask * vocal[:, None], prior, vocal, None, guess.treble)
        fit, posterior = self.fit(clips, guess, vocal, prior, callback)
        mask = models.wiener_mask(fit.parameters, fit.posterior)
        refiner = None
        if self.mask_from == "fusion" and guess.mask is not None:
            fusion, refiner = self._output_stages
            mask = fusion(clips, guess.mask, mask, fit.parameters.music_variance)
        high_band_mask = None if self.mask_from == "wiener" else guess.treble
        return MaskEstimate(mask * vocal[:, None], posterior, vocal, fit, high_band_mask, refiner)

    def guess(self, clips: Clips) -> Guess:
        """Run the pitch prior, estimate the pitch if it returns none, and impose a known pitch."""
        guess = self.pitch_prior(clips)
        validate_prior_output(guess, clips)
        if guess.pitch is None and guess.mask is not None:
            guess = guess._replace(pitch=HarmonicPrior().estimate_pitch(clips, guess.mask))
        if clips.known_f0 is None:
            return guess
        return guess._replace(pitch=impose_pitch(guess.nu.mT, clips.known_f0, pitch_axis(self)).mT)

    def state_prior(self, guess: Guess, vocal: Tensor) -> Tensor:
        """Return ``nu`` (batch, pitches + 1, frames), which is unvoiced outside ``vocal``."""
        pitched = guess.nu[:, :-1] + 1e-12
        voiced = pitched.sum(-2, keepdim=True)
        uniform = torch.full_like(pitched, 1 / pitched.shape[-2])
        pitch_given_voiced = uniform if self.learn_pitch_prior else pitched / voiced
        voiced = (voiced.clamp_max(1) if self.silent_state else 1.0) * vocal[:, None]
        return torch.cat([pitch_given_voiced * voiced, 1 - voiced], -2)

    def fit(
        self,
        clips: Clips,
        guess: Guess,
        vocal: Tensor,
        prior: Tensor,
        callback: Callback | None = None,
    ) -> tuple[models.Fit, Tensor]:
        """Prune ``prior``, run EM, and return the fit and the posterior over all pitches."""
        candidates = prune(prior, self.candidates)
        parameters = self.start(clips, guess, vocal, candidates)
        e_step, m_step = self.e_step or models.e_step, self.m_step or models.m_step
        fit = models.run_em(
            clips.power, parameters, self, clips.valid, callback, e_step=e_step, m_step=m_step
        )
        posterior = fit.posterior.pitch
        if guess.evidence_limit is not None and not self.learn_pitch_prior:
            posterior = limit_evidence(posterior, candidates.prior, guess.evidence_limit)
        return fit, spread_posterior(posterior, candidates, prior)

    def start(
        self, clips: Clips, guess: Guess, vocal: Tensor, candidates: Candidates
    ) -> models.Parameters:
        """Return the initial parameters for EM."""
        hz, midi = self.axes.hz.to(clips.power), self.axes.midi.to(clips.power)
        guide = self.build_guide(clips, guess, vocal)
        power = clips.power * clips.valid[:, None]
        vocal_power = power if guide is None else guide.estimate_vocals(power, magnitudes=False)
        return models.initial_parameters(
            vocal_power if guess.mask is not None else 0.25 * vocal_power,
            self._factorize_accompaniment(clips, guide, vocal),
            sources=self.sources.to(clips.power),
            filter_basis=self.filter_basis(self.axes.hz).to(clips.power),
            candidates=candidates.fine_indices,
            pitch_prior=candidates.prior,
            filters=self.filters,
            fit_gains=self.learn_gains,
            seed=self.seed,
            structure=self.structure,
            guide=guide,
            scales=Axes(hz, midi, self.frame_rate),
        )

    def build_guide(self, clips: Clips, guess: Guess, vocal: Tensor) -> models.Guide | None:
        """Return the prior's per-bin vocal estimate: its mask, or else its harmonic combs."""
        if guess.mask is not None:
            return models.Guide((guess.mask.mT * vocal[..., None]).contiguous().mT, measured=True)
        if self.learn_pitch_prior:  # the prior provides only the segments
            return None
        top = prune(self.state_prior(guess, vocal), 2)
        return models.guide_from_pitch(self._combs.to(clips.power), top.fine_indices, top.prior)

    def learn_music(self, clips: Clips, guess: Guess, vocal: Tensor) -> models.Factors:
        """Fit the accompaniment NMF to non-vocal frames, and to the residual of vocal frames."""
        return self._factorize_accompaniment(clips, self.build_guide(clips, guess, vocal), vocal)

    def _factorize_accompaniment(
        self, clips: Clips, guide: models.Guide | None, vocal: Tensor
    ) -> models.Factors:
        spectrum = self.structure.from_power(clips.power)
        bin_weights = None
        frame_weights = clips.audible & ~vocal
        if guide is not None:
            spectrum, bin_weights = guide.estimate_accompaniment(spectrum, self.magnitudes)
            frame_weights = clips.audible
        too_few_frames = frame_weights.sum(-1, keepdim=True) < clips.frame_rate / 2
        return models.nmf(
            spectrum,
            self.rank,
            iterations=self.dictionary_iterations,
            beta=self.beta,
            exponent=self.exponent,
            weights=torch.where(too_few_frames, clips.valid, frame_weights),
            bin_weights=bin_weights,
            seed=self.seed,
        )

    def voice(self, clips: Clips, mask: Tensor) -> Tensor:
        """Apply ``mask`` to each channel, and return the vocals as (batch, channels, samples)."""
        if self.spatial and clips.audio.shape[1] > 1:
            return clips.to_audio(models.multichannel_wiener(clips.spectra, mask))
        return clips.to_audio(clips.spectra * mask[:, None])

    # Values derived from the fields.

    @cached_property
    def grid(self) -> GridSettings:
        values = {spec.name: getattr(self, spec.name) for spec in fields(GridSettings)}
        return GridSettings(**values)

    @cached_property
    def structure(self) -> models.Structure:
        """The components and settings that are stored with the fitted parameters."""
        penalties = () if self.penalties is None else self.penalties
        values = {spec.name: getattr(self, spec.name) for spec in fields(models.Structure)}
        values["penalties"] = penalties if isinstance(penalties, tuple) else (penalties,)
        return models.Structure(**values)

    @cached_property
    def axes(self) -> Axes:
        """The bin frequencies, and the pitch grid subdivided by ``FINE_STEPS``."""
        return Axes(frequencies(self), pitch_axis(self, FINE_STEPS), self.frame_rate)

    @cached_property
    def sources(self) -> Tensor:
        """The glottal source spectra ``E`` (bins, fine pitches)."""
        f0_hz = midi_to_hz(self.axes.midi)
        options = {"spread": self.source_spread, "breath": self.source_breath}
        return models.source_spectra(f0_hz, self.axes.hz, self.glottal_source, **options)

    @cached_property
    def _combs(self) -> Tensor:
        return models.harmonic_combs(midi_to_hz(self.axes.midi), self.axes.hz)

    @property
    def _output_stages(self) -> tuple[MaskFusion, Refiner | None]:
        fusion = self.fusion or LearnedFusion.from_prior(self.pitch_prior)
        refiner = self.refiner or LearnedRefiner.from_prior(self.pitch_prior, quality=self.quality)
        return fusion, refiner if self.refine else None

    @property
    def learned_stages(self) -> dict[str, LearnedStage]:
        """The stages that run a network from a weights file, by field name."""
        stages: dict[str, object] = {"pitch_prior": self.pitch_prior}
        if self.mask_from == "fusion":
            stages["fusion"], stages["refiner"] = self._output_stages
        return {name: stage for name, stage in stages.items() if isinstance(stage, LearnedStage)}


def _refine_high_band(
    refiner: batching.SupportsHighBand, mixture: Audio, vocals: Audio, device: torch.device
) -> Audio:
    """Run on the device's executor thread, which does all the work on a GPU."""
    refine = partial(refiner.refine_high_band, mixture.samples, vocals.samples, vocals.sample_rate)
    return Audio(run_on_device(device, lambda *_: [refine(device)], vocals), vocals.sample_rate)
