"""Scoring one track's estimate with every metric that its references support."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sepmelody.datasets.directory import (
    drop_redundant_stems,
    select_reference_stems,
    zip_blocks,
)
from sepmelody.datasets.track import Song, Track, VocalActivityDetector, get_reference_segments
from sepmelody.errors import AudioError, DatasetError
from sepmelody.evaluation.sources import (
    Sources,
    get_estimate_sources,
    get_song_sources,
    group_stems,
    match_sources,
)
from sepmelody.io.annotations import check_annotations, read_melody
from sepmelody.io.decode import open_audio
from sepmelody.io.encode import save_audio
from sepmelody.io.stream import AudioStream
from sepmelody.metrics.melody import FRAME_STEP_S, compute_segmentation_f, score_melody
from sepmelody.metrics.registry import SOURCES
from sepmelody.metrics.separation import compute_energy, estimate_delay
from sepmelody.metrics.stems import StemChunk, StemScorer
from sepmelody.metrics.transcription import score_notes
from sepmelody.pipeline.adapter import LENGTH_TOLERANCE_S
from sepmelody.separation.interface import Estimate
from sepmelody.types import Array, Audio, Melody, Segment

log = logging.getLogger(__name__)
type Stems = Mapping[str, Audio | Path]
_CHUNK_S = 10
# A separator's filters may delay the signal by this much. Stem files get no tolerance.
_MAX_FILTER_DELAY_S = 0.01


class Scores(NamedTuple):
    """One track's scores, by column name."""

    values: dict[str, float]
    notes: list[str]  # why a value is NaN or unusually low
    duration_s: float

    @property
    def result(self) -> dict[str, object]:
        """The keys of a stored result."""
        details = {"duration_s": self.duration_s, "scores": self.values, "notes": self.notes}
        return {"status": "done", **details}


class SongScorer:
    """Scores estimates of one song, and shares the analysis of its references among them."""

    def __init__(self, song: Song) -> None:
        self.song = song
        self._segments = get_reference_segments(song)
        sources = get_song_sources(song)
        self._references = _ReferenceStems(sources, song.mixture) if sources else None

    def score_estimate(self, estimate: Estimate, stem_files: Stems | None = None) -> Scores:
        song = self.song
        scores = Scores({}, [], self.song.mixture.duration)
        sources = group_stems(stem_files) if stem_files else get_estimate_sources(estimate)
        if self._references is not None and sources:
            scores = self._references.score_sources(sources)
        _add_annotation_scores(scores, song.melody, self._segments, estimate)
        if song.notes is not None and estimate.notes is not None:
            values = score_notes(song.notes, estimate.notes, loose=song.loose_notes)
            scores.values.update(prefix_names("notes", values))
        return scores


def score_estimate(song: Song, estimate: Estimate) -> Scores:
    """Return every metric that both the references in ``song`` and ``estimate`` support."""
    return SongScorer(song).score_estimate(estimate)


def score_files(
    track: Track,
    stems: Mapping[str, Path],
    melody: Melody | None = None,
    segments: Sequence[Segment] | None = None,
) -> Scores:
    """Score the files from ``find_stems``. A track with stem files is streamed, not loaded."""
    estimate = Estimate(melody=melody, segments=segments)
    stems = drop_redundant_stems(stems) if "vocals" in stems else {}
    if not (track.stems and stems):
        return SongScorer(track.load()).score_estimate(estimate, stems)
    references = _ReferenceStems(group_stems(select_reference_stems(track.stems)))
    scores = references.score_sources(group_stems(stems))
    reference = read_melody(track.pitch_file) if track.pitch_file and melody else None
    _add_annotation_scores(scores, reference, references.activity.compute_segments(), estimate)
    return scores


def prefix_names(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}_{name}": value for name, value in values.items()}


def save_stems(
    directory: Path, vocals: Audio, accompaniment: Audio, parts: Mapping[str, Audio] | None = None
) -> None:
    for name, stem in {**(parts or {}), "accompaniment": accompaniment}.items():
        save_audio(directory / f"{name}.wav", stem)
    save_audio(directory / "vocals.wav", vocals)  # last, because it marks completion


def has_stems(directory: Path) -> bool:
    return (directory / "vocals.wav").exists()


def save_references(directory: Path, song: Song) -> None:
    if song.vocals and song.accompaniment and not has_stems(directory):
        save_stems(directory, song.vocals, song.accompaniment)


def _add_annotation_scores(
    scores: Scores, melody: Melody | None, segments: Sequence[Segment] | None, estimate: Estimate
) -> None:
    values, _, duration_s = scores
    check_annotations("The estimate", duration_s, estimate.segments, estimate.melody)
    if melody is not None and estimate.melody is not None:
        check_annotations("The reference", duration_s, None, melody)
        values |= prefix_names("melody", score_melody(melody, estimate.melody))
    if segments is not None and estimate.segments is not None:
        f_measure = compute_segmentation_f(segments, estimate.segments, duration_s)
        values["segmentation_frame_f"] = f_measure
    if segments is not None and not segments and estimate.melody is not None:
        f0_hz = estimate.melody.at(np.arange(FRAME_STEP_S / 2, duration_s, FRAME_STEP_S))
        values["instrumental_voiced_frames"] = float(np.mean(f0_hz > 0))


class _ReferenceStems:
    """A track's reference sources, read in chunks alongside an estimate's."""

    def __init__(self, sources: Sources, mixture: Audio | None = None) -> None:
        self._sources, self._mixture = sources, mixture
        with _open_stems({name: sources[name] for name in SOURCES}, "reference") as streams:
            rate = streams[0].sample_rate
            count = max(stream.channel_count for stream in streams)
            for stream in streams:
                if stream.sample_rate != rate or stream.channel_count not in (1, count):
                    raise DatasetError(
                        f"{stream.name} differs from the other stems in sample rate or channels."
                    )
        self._sample_rate, self._channel_count = rate, count
        # Without a mixture, the pass over the vocals and the accompaniment measures it.
        self._sample_count = mixture.samples.shape[-1] if mixture else 0
        self._scorers: dict[tuple[str, ...], StemScorer] = {}

    def score_sources(self, sources: Sources) -> Scores:
        groups, notes = match_sources(self._sources, sources)
        values: dict[str, float] = {}
        for references, estimates in groups:
            names = tuple(references)
            scorer = StemScorer(self._sample_rate, self._channel_count, names)
            read_chunks = partial(self._read_chunks, references, estimates)
            scores, silence_notes = self._scorers.setdefault(names, scorer).score_chunks(
                read_chunks
            )
            values |= scores
            notes += silence_notes
            if names == SOURCES:
                has_files = isinstance(estimates["vocals"][0], Path)
                notes += self._check_alignment(0 if has_files else _MAX_FILTER_DELAY_S)
        return Scores(values, list(dict.fromkeys(notes)), self._sample_count / self._sample_rate)

    def _check_alignment(self, tolerance_s: float) -> Iterator[str]:
        """Check only the chunk with the loudest vocals, so that the cost is bounded."""
        references, estimates, _ = self._loudest_chunk
        for source, reference, estimate in zip(SOURCES, references, estimates, strict=True):
            delay = estimate_delay(reference.mean(0), estimate.mean(0), self._sample_rate)
            if delay_s := delay / self._sample_rate:
                shift = f"{1000 * abs(delay_s):.3g} ms {'late' if delay > 0 else 'early'}"
                message = f"The estimated {source} stem is {shift} relative to the reference."
                if abs(delay_s) >= tolerance_s:
                    raise AudioError(f"{message} Remove the offset, and score it again.")
                log.warning("%s", message)
                yield message

    def _read_chunks(self, reference_stems: Sources, stems: Sources) -> Iterator[StemChunk]:
        rate, chunk_length = self._sample_rate, _CHUNK_S * self._sample_rate
        is_whole_song = tuple(stems) == SOURCES
        max_energy = -1.0
        position = 0
        if is_whole_song:
            self.activity = VocalActivityDetector(rate)
        with (
            _open_stems(reference_stems, "reference") as reference_streams,
            _open_stems(stems, "estimated") as streams,
        ):
            split, lengths = len(reference_streams), np.zeros(len(streams))
            for stream in streams:
                if self._channel_count > 1 and stream.channel_count not in (1, self._channel_count):
                    raise AudioError(
                        f"{stream.name}: has {stream.channel_count} channels, "
                        f"but the reference has {self._channel_count}."
                    )
            for blocks in zip_blocks([*reference_streams, *streams], rate, chunk_length):
                lengths += [block.shape[1] for block in blocks[split:]]
                length = max(block.shape[1] for block in blocks[:split])
                if not is_whole_song:  # a named reference may end before the song
                    length = min(chunk_length, self._sample_count - position)
                if not length:
                    continue
                shape = self._channel_count, length
                references = _sum_sources(reference_stems, blocks[:split], *shape)
                estimates = _sum_sources(stems, blocks[split:], *shape)
                mixture = references.sum(0)
                if self._mixture is not None:
                    mixture = self._mixture.numpy()[:, position:][:, :length]
                chunk = StemChunk(references, estimates, mixture)
                position += length
                if is_whole_song:
                    if not stems["accompaniment"]:
                        estimates[1] = mixture - estimates[0]
                    if (energy := float(compute_energy(references[0]))) > max_energy:
                        max_energy = energy
                        self._loudest_chunk = chunk
                    self._sample_count = position
                    self.activity.add_block(references[0])
                yield chunk
            for stream, length in zip(streams, lengths, strict=True):
                if abs(length - self._sample_count) > LENGTH_TOLERANCE_S * rate:
                    raise AudioError(
                        f"{stream.name}: lasts {length / rate:.2f} s, "
                        f"but the reference lasts {self._sample_count / rate:.2f} s."
                    )


def sum_stems(stems: Stems, blocks: Sequence[Array], channel_count: int, length: int) -> Array:
    """Sum one block per stem into (vocals and accompaniment, channels, samples), zero-padded."""
    sources = {name: group_stems(stems).get(name, []) for name in SOURCES}
    blocks_by_stem = dict(zip(stems.values(), blocks, strict=True))
    ordered = (blocks_by_stem[stem] for parts in sources.values() for stem in parts)
    return _sum_sources(sources, ordered, channel_count, length)


def _sum_sources(
    sources: Sources, blocks: Iterable[Array], channel_count: int, length: int
) -> Array:
    """Sum one block per stem of each source into (sources, channels, samples), zero-padded."""
    totals = np.zeros((len(sources), channel_count, length), np.float32)
    blocks = iter(blocks)
    for total, stems in zip(totals, sources.values(), strict=True):
        for block in islice(blocks, len(stems)):
            samples = block if len(block) == channel_count else block.mean(0)
            total[:, : block.shape[1]] += samples[..., :length]
    return totals


@contextmanager
def _open_stems(sources: Sources, role: str) -> Iterator[list[AudioStream]]:
    with ExitStack() as stack:
        yield [
            replace(AudioStream.from_audio(stem), name=f"The {role} {name} stem")
            if isinstance(stem, Audio)
            else stack.enter_context(open_audio(stem))
            for name, stems in sources.items()
            for stem in stems
        ]
