"""All separation metrics of a track, in two passes over its chunks and in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sepmelody.metrics import bss_eval, separation
from sepmelody.metrics.registry import SOURCES
from sepmelody.types import Array

_HIGH_BAND_HZ = 8000
_MIN_HIGH_BAND_FRACTION = 1e-9  # of the vocal energy; less is rounding noise
_MAX_CACHED_BYTES = 1 << 27  # a smaller track is decoded only once
_MAX_V4_CHANNELS = 2  # the cost of the filters is cubic in the channel count


class StemChunk(NamedTuple):
    """A chunk of a track. All but the last have a whole number of seconds."""

    references: Array  # (sources, channels, samples)
    estimates: Array  # (sources, channels, samples)
    mixture: Array  # (channels, samples)


class StemScorer:
    """Scores estimates of one track, and shares the factorization of its references among them.

    ``sources`` names the rows of each chunk. Any other than ``SOURCES`` get the columns
    ``stems_<source>_<metric>``, without BSS Eval v3, which is reported only for singing voice.
    """

    def __init__(
        self, sample_rate: int, channel_count: int, sources: Sequence[str] = SOURCES
    ) -> None:
        self._sample_rate, self._channel_count = sample_rate, channel_count
        self._sources = tuple(sources)
        self._projectors: dict[int, bss_eval.Projector] = {}

    def score_chunks(
        self, read_chunks: Callable[[], Iterable[StemChunk]]
    ) -> tuple[dict[str, float], list[str]]:
        """Return the scores by column name, and a note for each silent source."""
        sums = _Sums(self._sample_rate, self._channel_count, self._sources)
        cached, size_bytes = list[StemChunk](), 0
        for chunk in read_chunks():
            sums.add_chunk(chunk)
            size_bytes += sum(array.nbytes for array in chunk)
            cached = [*cached, chunk] if size_bytes < _MAX_CACHED_BYTES else []
        correlations = sums.correlator.compute_correlations()
        is_named = self._sources != SOURCES
        ratios = ({} if is_named else self._score_v3(sums, correlations)) | sums.score_sources()
        if self._channel_count <= _MAX_V4_CHANNELS and len(self._sources) > 1:
            ratios |= self._score_v4(sums, correlations, cached or read_chunks())
        scores = {
            f"{'stems_' * is_named}{source}_{name}": float(values[index])
            for index, source in enumerate(self._sources)
            for name, values in ratios.items()
        }
        return scores | ({} if is_named else sums.score_vocals()), list(sums.describe_silence())

    def _get_projector(self, correlations: Array) -> bss_eval.Projector:
        return self._projectors.setdefault(len(correlations), bss_eval.Projector(correlations))

    def _score_v3(self, sums: _Sums, correlations: Array) -> dict[str, Array]:
        """Score the mono downmix, whose correlations are the means over channels."""
        names = [f"{ratio}_mir_eval" for ratio in ("sdr", "sir", "sar", "nsdr")]
        if not sums.mono_energies[:2].all():
            return dict.fromkeys(names, np.full(2, np.nan))
        by_source = correlations.reshape(2, self._channel_count, -1, correlations.shape[-1]).mean(1)
        stems = by_source[:, :-1].reshape(2, 4, self._channel_count, -1).mean(2)
        mono = np.concatenate([stems, by_source[:, -1:]], 1)
        rows = [2, 3, 4, 4]  # both estimates, then the mixture as the baseline for each source
        energies = sums.mono_energies[rows].reshape(2, 2)
        projector = self._get_projector(mono[:, :2])
        ratios = bss_eval.compute_v3_ratios(projector, mono[:, rows], energies)
        sdr, baseline = ratios["sdr"]
        sdr = np.where(sums.energies[1] > 0, sdr, np.minimum(sdr, baseline))
        values = [sdr, ratios["sir"][0], ratios["sar"][0], sdr - baseline]
        return dict(zip(names, values, strict=True))

    def _score_v4(
        self, sums: _Sums, correlations: Array, chunks: Iterable[StemChunk]
    ) -> dict[str, Array]:
        names = [f"{ratio}_v4{rule}" for rule in ("", "_strict") for ratio in bss_eval.V4_RATIOS]
        source_count = len(self._sources)
        if not sums.energies[0].all():
            return dict.fromkeys(names, np.full(source_count, np.nan))
        row_count = len(correlations)
        window_length = min(self._sample_rate, sums.sample_count)
        projector = self._get_projector(correlations[:, :row_count])
        scorer = bss_eval.WindowScorer(
            projector, correlations[:, row_count:-1], source_count, window_length
        )
        for chunk in chunks:
            scorer.add_chunk(chunk.references, chunk.estimates)
        medians = np.apply_along_axis(_compute_median, -1, np.concatenate(scorer.ratios))
        return dict(zip(names, medians, strict=True))


def _compute_median(values: Array) -> float:
    """``np.nanmedian`` without its all-NaN warning, which threads cannot safely suppress."""
    return np.nan if np.isnan(values).all() else float(np.nanmedian(values))


class _Sums:
    """The statistics that the first pass accumulates."""

    def __init__(self, sample_rate: int, channel_count: int, sources: Sequence[str]) -> None:
        self._cutoff = _HIGH_BAND_HZ / sample_rate
        self._sources = sources
        row_count = len(sources) * channel_count
        self.correlator = bss_eval.Correlator(row_count, 2 * row_count + 1)
        self.sample_count = 0
        self.energies = np.zeros((3, len(sources)))  # (reference, estimate, error) by source
        self.products = np.zeros(len(sources))  # of each source's reference and estimate
        self.mono_energies = np.zeros(2 * len(sources) + 1)  # references, estimates and mixture
        self.high_band_energies = np.zeros(2)  # of the vocal reference and its error

    def add_chunk(self, chunk: StemChunk) -> None:
        references, estimates, mixture = chunk
        stems = np.concatenate([references, estimates])
        mono = mixture.mean(0)[None]
        errors = estimates - references
        self.correlator.add_chunk(np.concatenate([*stems, mono]))
        self.sample_count += mono.shape[-1]
        self.energies += [separation.dot(x, x).sum(1) for x in (references, estimates, errors)]
        self.products += separation.dot(references, estimates).sum(1)
        downmixes = np.concatenate([stems.mean(1, dtype=float), mono])
        self.mono_energies += separation.dot(downmixes, downmixes)
        if self._cutoff < 0.5:
            self.high_band_energies += [
                separation.compute_high_band_energy(x[0], self._cutoff)
                for x in (references, errors)
            ]

    def score_sources(self) -> dict[str, Array]:
        reference, estimate, error = self.energies
        sdr = np.where(reference > 0, separation.compute_ratio_db(reference, error), np.nan)
        si_sdr = separation.compute_si_sdr_from_sums(reference, self.products, estimate)
        return {"sdr_plain": sdr, "si_sdr": si_sdr}

    def score_vocals(self) -> dict[str, float]:
        (vocals, accompaniment), (estimate, _), _ = self.energies
        if accompaniment and not vocals:
            return {"instrumental_voice_energy": float(estimate / accompaniment)}
        if self.high_band_energies[0] > _MIN_HIGH_BAND_FRACTION * vocals:
            sdr = separation.compute_ratio_db(*self.high_band_energies)
            return {"vocals_sdr_above_8khz": float(sdr)}
        return {}

    def describe_silence(self) -> Iterator[str]:
        for index, source in enumerate(self._sources):
            if not self.mono_energies[index]:
                yield f"The reference {source} stem is silent, so the metrics that need it are NaN."
            elif not self.energies[1, index]:
                yield (
                    f"The estimated {source} stem is silent. It gets the minimum score, "
                    "except in museval's metrics, which are NaN."
                )
