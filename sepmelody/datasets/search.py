"""Query-by-humming datasets: a library of songs, and queries with their relevant songs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from sepmelody.datasets.directory import find_stems, load_stem_directories
from sepmelody.datasets.synthetic import example
from sepmelody.datasets.track import Song
from sepmelody.datasets.ultrastar import find_charts, read_chart
from sepmelody.errors import DatasetError
from sepmelody.io.decode import load
from sepmelody.io.files import has_media_suffix
from sepmelody.io.midi import MidiMelody, has_midi_suffix, read_midi_melody
from sepmelody.io.table import read_named_rows
from sepmelody.runtime.paths import expand_user_path
from sepmelody.synth.oscillator import CONTROL_RATE, SAMPLE_RATE
from sepmelody.synth.singer import synthesize_singing
from sepmelody.types import Audio, Note, PathName

Roots = PathName | Sequence[PathName]
_QBSH_DUPLICATES = ("00001", "00015")  # these two songs have the same melody
_MIN_NOTES_PER_10_S = 12


@dataclass(frozen=True)
class SearchItem:
    """A song or a query that is loaded on demand."""

    name: str
    load: Callable[[], Audio | MidiMelody]
    files: Sequence[Path] = ()
    content_key: str = ""  # identifies the content, together with the hashes of `files`


@dataclass(frozen=True, kw_only=True)
class Query(SearchItem):
    """A query with its relevance judgments."""

    relevant_songs: Sequence[str]  # retrieving any one of these is correct
    excluded_songs: Sequence[str] = ()  # not ranked for this query


class SearchSet(NamedTuple):
    """A library and its queries."""

    songs: Sequence[SearchItem]
    queries: Sequence[Query]


def load_qbsh(
    root: PathName,
    distractors: Roots = (),
    most_distractors: int | None = None,
    mid_song: bool = False,
) -> SearchSet:
    """Load MIR-QBSH, with at most ``most_distractors`` songs from ``distractors`` added.

    ``mid_song`` prepends a distractor to each song, so that no query matches a song's start.
    """
    root = expand_user_path(root)
    queries = []
    songs = find_songs(root / "midiFile") if (root / "midiFile").is_dir() else []
    extra_songs = find_songs(distractors)[:most_distractors]
    if mid_song:
        if not extra_songs:
            raise DatasetError("mid_song=true requires MIDI distractors to prepend to the songs.")
        choices = np.random.default_rng(0).choice(len(extra_songs), len(songs))
        for index, (song, choice) in enumerate(zip(songs, choices, strict=True)):
            paths = [extra_songs[choice].files[0], song.files[0]]
            songs[index] = SearchItem(song.name, partial(_join_midi, *paths), paths, "medley")
    for clip in sorted(filter(has_media_suffix, (root / "waveFile").rglob("*"))):
        name = clip.relative_to(root / "waveFile").with_suffix("").as_posix()
        relevant = _QBSH_DUPLICATES if clip.stem in _QBSH_DUPLICATES else [clip.stem]
        queries.append(Query(name, partial(load, clip), [clip], relevant_songs=relevant))
    songs += [replace(song, name=f"distractor {song.name}") for song in extra_songs]
    return _build_search_set(songs, queries, root, "midiFile/N.mid and waveFile/**/N.wav")


def load_query_list(root: PathName, songs: Roots) -> SearchSet:
    """Load ``root/queries.csv``, with columns ``query``, ``song`` and optionally ``leave_out``."""
    root = expand_user_path(root)
    queries = [
        Query(
            row["query"],
            partial(_load_audio_or_midi, root / row["query"]),
            [root / row["query"]],
            relevant_songs=[row["song"]],
            excluded_songs=[row["leave_out"]] if row.get("leave_out") else [],
        )
        for row in read_named_rows(root / "queries.csv", "query", "song")
    ]
    return _build_search_set(find_songs(songs), queries, root, "rows in queries.csv")


def load_phrase_queries(
    root: PathName,
    distractors: Roots = (),
    per_song: int = 10,
    seconds: float = 10.0,
    style: str = "moved",
    seed: int = 0,
) -> SearchSet:
    """Sample MIDI queries from UltraStar charts, to search the charts' recordings.

    :func:`perturb_notes` defines the values of ``style``.
    """
    if style not in ("exact", "moved", "humanized"):
        raise DatasetError(f"style is {style!r}. Use exact, moved or humanized.")
    root = expand_user_path(root)
    queries, songs = [], []
    charted_names = set()
    min_note_count = _MIN_NOTES_PER_10_S * seconds / 10
    for chart_index, (name, path, audio_path, _) in enumerate(find_charts(root)):
        notes = read_chart(path).notes
        rng = np.random.default_rng([seed, chart_index])
        phrases = [
            [note for note in notes[index:] if note.offset_s <= first_note.onset_s + seconds]
            for index, first_note in enumerate(notes)
        ]
        phrases = [phrase for phrase in phrases if len(phrase) >= min_note_count]
        for index in sorted(rng.permutation(len(phrases))[:per_song]):
            parts = [perturb_notes(phrases[index], style, rng)]
            query_name = f"{name}/{phrases[index][0].onset_s:.2f}"
            key = repr(parts)
            load_query = partial(MidiMelody, parts)
            queries.append(Query(query_name, load_query, [path], key, relevant_songs=[name]))
        charted_names.add(name.partition("/")[0])
        if audio_path:
            songs.append(SearchItem(name, partial(load, audio_path), [audio_path]))
            if path.parent == root:
                charted_names.add(audio_path.stem)
    songs += [song for song in find_songs(root) if song.name not in charted_names]
    layout = "UltraStar charts (*.txt) with their audio"
    return _build_search_set([*songs, *find_songs(distractors)], queries, root, layout)


def generate_hum_queries(count: int = 6, seconds: float = 30.0, seed: int = 0) -> SearchSet:
    """Return ``count`` synthetic songs, each with a synthetic hum as its query."""
    generate_song = cache(partial(example, seconds))

    def load_hum(index: int) -> Audio:
        return synthesize_hum(generate_song(seed=index).notes or [], np.random.default_rng(index))

    songs, queries = [], []
    for i in range(seed, seed + count):
        load_song = partial(_load_mixture, partial(generate_song, seed=i))
        key = f"{seconds} {i}"
        songs.append(SearchItem(f"song{i}", load_song, (), f"song {key}"))
        load_query = partial(load_hum, i)
        queries.append(Query(f"hum{i}", load_query, (), f"hum {key}", relevant_songs=[f"song{i}"]))
    return SearchSet(songs, queries)


def synthesize_hum(notes: Sequence[Note], rng: Generator, seconds: float = 8.0) -> Audio:
    """Synthesize a humanized rendition of a random excerpt of ``notes``, ``seconds`` long."""
    start_s = rng.uniform(notes[0].onset_s, max(notes[-1].offset_s - seconds, notes[0].onset_s))
    excerpt = [note for note in notes if start_s <= note.onset_s < start_s + seconds]
    excerpt = perturb_notes(excerpt, "humanized", rng)
    samples, _ = synthesize_singing(excerpt, int((excerpt[-1].offset_s + 0.3) * CONTROL_RATE), rng)
    return Audio(torch.from_numpy(0.5 * samples / np.abs(samples).max()).float()[None], SAMPLE_RATE)


def perturb_notes(notes: Sequence[Note], style: str, rng: Generator) -> list[Note]:
    """Shift ``notes`` to start at 0 s, and perturb them according to ``style``.

    ``exact`` changes nothing else. ``moved`` applies a random transposition and tempo.
    ``humanized`` also adds pitch errors, duration errors and pauses.
    """
    onsets, offsets, midi = np.array(notes).T
    durations, rests = offsets - onsets, np.append(onsets[1:] - offsets[:-1], 0)
    if style != "exact":
        stretch = 2 ** rng.uniform(-0.5, 0.5)
        durations, rests, midi = durations * stretch, rests * stretch, midi + rng.integers(-6, 7)
    if style == "humanized":
        durations = durations * np.exp(rng.normal(0, 0.15, len(notes)))
        rests = rests + rng.uniform(0.1, 0.5, len(notes)) * (rng.random(len(notes)) < 0.1)
        midi = midi + rng.normal(0, 0.35, len(notes))
    onsets = np.cumsum(durations + rests) - durations - rests
    return list(map(Note._make, np.column_stack([onsets, onsets + durations, midi]).tolist()))


def find_songs(roots: Roots) -> list[SearchItem]:
    """List one song per entry of each root: an audio or MIDI file, or a directory.

    A directory contributes the sum of its stems, or else its first audio or MIDI file.
    """
    songs = []
    for root in roots if isinstance(roots, list | tuple) else [roots]:
        if not (root := expand_user_path(str(root))).is_dir():
            raise DatasetError(f"{root} is not a directory. Expected a directory of songs.")
        for entry in sorted(root.iterdir()):
            files = sorted(entry.iterdir()) if entry.is_dir() else [entry]
            name = entry.name if entry.is_dir() else entry.stem
            if entry.is_dir() and "vocals" in find_stems(files):
                track = load_stem_directories(entry)[0]
                songs.append(SearchItem(name, partial(_load_mixture, track.load), track.files))
            elif media := [f for f in files if has_media_suffix(f) or has_midi_suffix(f)]:
                songs.append(SearchItem(name, partial(_load_audio_or_midi, media[0]), media[:1]))
    return songs


def _load_audio_or_midi(path: Path) -> Audio | MidiMelody:
    return read_midi_melody(path) if has_midi_suffix(path) else load(path)


def _load_mixture(load_song: Callable[[], Song]) -> Audio:
    return load_song().mixture


def _join_midi(first_path: Path, second_path: Path) -> MidiMelody:
    first, second = (read_midi_melody(path).parts[0] for path in (first_path, second_path))
    shift_s = first[-1].offset_s - second[0].onset_s
    shifted = [Note(onset + shift_s, offset + shift_s, midi) for onset, offset, midi in second]
    return MidiMelody([[*first, *shifted]])


def _build_search_set(
    songs: list[SearchItem], queries: list[Query], root: Path, layout: str
) -> SearchSet:
    if not queries:
        raise DatasetError(f"{root} has no queries. Expected {layout}.")
    names = {song.name for song in songs}
    if len(names) < len(songs):
        raise DatasetError("Two songs of the library have the same name.")
    for query in queries:
        if names.isdisjoint(query.relevant_songs):
            song_name = query.relevant_songs[0]
            raise DatasetError(f"The query {query.name} expects {song_name}, which is not a song.")
    return SearchSet(songs, queries)
