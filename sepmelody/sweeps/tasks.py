"""The work of a job on one track or query: run the method, measure its cost, and score it."""

import io
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
lazy import resource

import numpy as np
import torch

from sepmelody.datasets.directory import VOICE_STEMS
from sepmelody.datasets.search import Query, SearchItem
from sepmelody.datasets.track import Song, get_reference_melody, get_reference_segments
from sepmelody.errors import DatasetError, UnusableQueryError
from sepmelody.evaluation.dataset import hash_search_item
from sepmelody.evaluation.scoring import SongScorer, prefix_names
from sepmelody.evaluation.store import Record, RunDirectory
from sepmelody.evaluation.voices import get_reference_parts, score_voices
from sepmelody.io.files import write_bytes
from sepmelody.io.stream import AudioStream
from sepmelody.metrics import transcription as metrics
from sepmelody.metrics.search import score_ranking
from sepmelody.pipeline import Pipeline
from sepmelody.pipeline.accumulators import NamedStemAccumulator, SeparationAccumulator
from sepmelody.pipeline.voice_splitting import split_vocals
from sepmelody.retrieval.interface import Library, Matcher, open_audio_or_midi
from sepmelody.runtime.hashing import hash_json
from sepmelody.runtime.parallel import map_in_parallel
from sepmelody.separation.interface import Estimate
from sepmelody.settings import ScoreSettings
from sepmelody.sweeps.prior_cache import PriorCache, active_cache
from sepmelody.transcription.api import Transcriber
from sepmelody.transcription.harmony.key import Key
from sepmelody.transcription.lyrics.aligner import create_aligner
from sepmelody.transcription.lyrics.text import Line
from sepmelody.transcription.result import Transcription
from sepmelody.transcription.rhythm.quantization import quantize_notes
from sepmelody.types import Array


class LoadedTrack:
    """A decoded track, with the scorer and the prior cache that all jobs share."""

    def __init__(self, name: str, song: Song, *, is_exclusive: bool) -> None:
        self.name = name
        self.song = song
        self.scorer = SongScorer(song)
        self.is_exclusive = is_exclusive  # whether no other track runs in this process
        self.prior_cache = PriorCache(_get_cpu_clock(is_exclusive))


@dataclass(frozen=True)
class SeparationTask:
    """A separator's pipeline, with its oracle inputs and requested outputs."""

    pipeline: Pipeline
    true_segments: bool = False
    true_pitch: bool = False
    melody_only: bool = False
    notes: bool = False  # also transcribe
    lyrics: bool = False  # also transcribe, and align the track's words
    voices: bool = False  # also split the vocals into lead and backing

    def run_track(self, track: LoadedTrack) -> tuple[Record, Estimate]:
        song = track.song
        cache = track.prior_cache
        segments = get_reference_segments(song) if self.true_segments else None
        pitch = get_reference_melody(song) if self.true_pitch else None
        if (self.true_segments and segments is None) or (self.true_pitch and pitch is None):
            raise DatasetError("true_segments and true_pitch need reference stems or pitch labels.")
        # As in `separate`, the singers' parts guide the split, not the separator.
        parts = get_reference_parts(song) if self.voices and self.true_pitch else []
        pipeline = replace(self.pipeline, segments=segments, pitch=None if parts else pitch)
        cache.saved_wall_s = cache.saved_cpu_s = 0.0
        with active_cache.set(cache), _measure_costs(pipeline.device, track.is_exclusive) as costs:
            estimate, transcription = self._compute_estimate(pipeline, track)
            voices = split_vocals(estimate, parts, device=pipeline.device) if self.voices else None
        if costs:
            costs["cost_wall_s"] += cache.saved_wall_s
            costs["cost_cpu_s_per_s"] += cache.saved_cpu_s
            costs["cost_cpu_s_per_s"] /= song.mixture.duration
        if voices is not None:
            stems = dict(zip(VOICE_STEMS, (voice.audio for voice in voices), strict=True))
            estimate = replace(estimate, stems={**estimate.stems, **stems})
        scores = track.scorer.score_estimate(estimate)
        if transcription is not None:
            scores.values.update(_score_transcription(song, transcription))
        if voices is not None:
            scores.values.update(prefix_names("voices", score_voices(song, voices)))
        if not scores.values:
            scores.notes.append("The dataset has no reference for the separator's outputs.")
        scores.values.update(costs)
        return scores.result | {"has_stems": estimate.vocals is not None}, estimate

    def _compute_estimate(
        self, pipeline: Pipeline, track: LoadedTrack
    ) -> tuple[Estimate, Transcription | None]:
        name, song = track.name, track.song
        if not (self.melody_only or self.notes or self.lyrics or self.voices):
            return pipeline.compute_estimate(song.mixture, name=name, truth=song), None
        stream = AudioStream.from_audio(song.mixture)
        if self.melody_only:
            return Estimate(melody=pipeline.extract_melody(stream, name=name, truth=song)), None
        lines = [tuple(text for _, text in line) for line in song.words or () if self.lyrics]
        lyrics = [Line(words, number) for number, words in enumerate(lines, 1)]
        transcriber = Transcriber(create_aligner(lyrics or None, pipeline.device, name=name))
        accumulator, named_stems = SeparationAccumulator(stream), NamedStemAccumulator()
        for chunk in pipeline.pieces(stream, name=name, truth=song):
            transcriber.add_chunk(chunk)
            accumulator.add_chunk(chunk)
            named_stems.add_chunk(chunk)
        result = accumulator.build_separation()
        estimate = Estimate(result.vocals, result.accompaniment, result.melody, result.segments)
        estimate = replace(estimate, stems=named_stems.pop_stems())
        if not (self.notes or self.lyrics):
            return estimate, None
        transcription = transcriber.build_transcription(stream, ScoreSettings())
        return replace(estimate, notes=transcription.intoned_notes), transcription


def _score_transcription(song: Song, result: Transcription) -> dict[str, float]:
    """Return the transcription metrics that ``song`` has references for, except note F."""
    values = {}
    score = result.score
    if song.beats is not None:
        values["score_beat_f"] = metrics.compute_beat_f(song.beats, result.beats)
    if song.downbeats is not None:
        values["score_downbeat_f"] = metrics.compute_beat_f(song.downbeats, result.downbeats)
    if song.tempo is not None:
        values["score_tempo_accuracy"] = metrics.compute_tempo_accuracy(song.tempo, score.tempo)
    if song.key is not None:
        keys = ((key.tonic, key.minor) for key in (Key.from_string(song.key), score.key))
        values["score_key_weighted"] = metrics.compute_key_score(*keys)
    if song.notes is not None and song.lines is not None:
        notes, grid, finest = result.notes, result.analysis.grid, result.settings.finest
        quantized = quantize_notes(notes, grid.beats, grid.metre.beat_ticks, finest, grid.swing)
        ticks = [(note.start, note.end) for note in quantized.notes]
        values["notes_foreign_share"] = metrics.compute_foreign_fraction(song.notes, notes)
        values |= prefix_names("notes_repeats", metrics.score_repeats(song.lines, notes, ticks))
    if song.words and result.words:
        reference = [onset_s for line in song.words for onset_s, _ in line]
        estimate = [word.onset_s if word.syllables else None for word in result.words]
        values["score_word_accuracy"] = metrics.compute_word_accuracy(reference, estimate)
    return values


class SearchTask:
    """Ranks a library for each query. Descriptors are cached in the results directory."""

    def __init__(
        self, matcher: Matcher, config: Mapping[str, Any], run: RunDirectory, device: torch.device
    ) -> None:
        self._matcher, self._songs, self._device = matcher, run.dataset.songs, device
        # A plug-in's `kind` may omit settings that its descriptors depend on.
        is_built_in = config["_target_"].startswith("sepmelody.")
        key = [run.version, matcher.kind, config.get("separator") if is_built_in else config]
        self._cache_directory = run.root / "cache" / hash_json(key)

    def run_query(self, query: Query) -> Record:
        library = self._library
        notes = []
        scores, costs = np.zeros(len(self._songs)), {}
        try:
            descriptor = self._load_descriptor(query, "query", self._matcher.describe_query)
            with _measure_costs(self._device, is_exclusive=True) as costs:
                scores = library.match(descriptor).score
            del costs["cost_cpu_s_per_s"]
        except UnusableQueryError as error:
            notes.append(f"All songs tie. {error}")
        is_relevant = np.array([song.name in query.relevant_songs for song in self._songs])
        is_excluded = np.array([song.name in query.excluded_songs for song in self._songs])
        values = score_ranking(scores[is_relevant].max(), scores[~is_relevant & ~is_excluded])
        return {"status": "done", "scores": prefix_names("search", values) | costs, "notes": notes}

    @cached_property
    def _library(self) -> Library:
        def describe_song(index: int) -> Array:
            return self._load_descriptor(self._songs[index], "song", self._matcher.describe)

        # In random order, concurrent jobs fill different entries of the cache.
        order = np.random.default_rng().permutation(len(self._songs)).tolist()
        return self._matcher.library(map_in_parallel(describe_song, order, self._device))

    def _load_descriptor(self, item: SearchItem, role: str, compute: Callable[..., Array]) -> Array:
        path = self._cache_directory / f"{role}-{hash_search_item(item)}.npy"
        if path.exists():
            return np.load(path, allow_pickle=False)
        with open_audio_or_midi(item.load()) as source:
            descriptor = compute(source, self._device)
        np.save(buffer := io.BytesIO(), descriptor, allow_pickle=False)
        write_bytes(path, buffer.getvalue())
        return descriptor


def _get_cpu_clock(is_exclusive: bool) -> Callable[[], float]:
    return time.process_time if is_exclusive else time.thread_time


@contextmanager
def _measure_costs(device: torch.device, is_exclusive: bool) -> Iterator[dict[str, float]]:
    """Yield a dict that is filled on exit. The caller divides the CPU time by the audio duration.

    While other tracks run, memory cannot be attributed to one, and time only if it has one thread.
    """
    costs: dict[str, float] = {}
    if not is_exclusive and (device.type != "cpu" or torch.get_num_threads() > 1):
        yield costs
        return
    if is_exclusive:
        with suppress(OSError):  # only Linux can reset the process's peak RSS
            Path("/proc/self/clear_refs").write_text("5")
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    cpu_clock = _get_cpu_clock(is_exclusive)
    wall_s, cpu_s = time.perf_counter(), cpu_clock()
    yield costs
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        costs["cost_peak_gpu_mib"] = torch.cuda.max_memory_allocated(device) / 2**20
    costs.update(cost_wall_s=time.perf_counter() - wall_s, cost_cpu_s_per_s=cpu_clock() - cpu_s)
    if is_exclusive and sys.platform != "win32":
        max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        costs["cost_peak_rss_mib"] = max_rss / (2**20 if sys.platform == "darwin" else 2**10)
