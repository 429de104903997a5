"""Detection of the tracks that a separator's weights were trained on."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from sepmelody.datasets.track import Track
from sepmelody.evaluation.dataset import Dataset
from sepmelody.prior.learned import LearnedPrior
from sepmelody.prior.weights import resolve_weights_path, training_record
from sepmelody.runtime.hashing import hash_file
from sepmelody.separation.interface import MelodyExtractor
lazy from sepmelody.retrieval.separating import SeparatingMatcher

_MAX_DEPTH = 4  # of nested attributes, such as a model inside a user's separator


def find_seen_tracks(separator: object, tracks: Sequence[Track], *, needs_melody: bool) -> set[str]:
    """Return the names of the ``tracks`` in the training data of the weights that a job uses."""
    paths = set(_find_weights(separator))
    if needs_melody and not isinstance(separator, MelodyExtractor):
        paths.add(resolve_weights_path(None))  # used by the pipeline's fallback melody extractor
    return _match_training_data(paths, tracks)


def exclude_training_tracks(separator: object, tracks: Sequence[Track]) -> list[Track]:
    """Drop the ``tracks`` seen in training. Without weights, drop those of the shipped weights."""
    paths = set(_find_weights(separator)) or set(filter(Path.exists, [resolve_weights_path(None)]))
    seen = _match_training_data(paths, tracks)
    return [track for track in tracks if track.name not in seen]


def find_seen_queries(matcher: object, dataset: Dataset) -> set[str]:
    """Return the names of the queries whose relevant song is in the weights' training data."""
    if not isinstance(matcher, SeparatingMatcher):
        return set()
    paths = matcher.build_song_pipeline("cpu").melody_extractor.weights_paths
    songs = [Track(song.name, song.load) for song in dataset.songs]  # type: ignore[arg-type]
    seen = _match_training_data(set(paths), songs)
    return {query.name for query in dataset.tracks if seen.intersection(query.relevant_songs)}


def find_seen_outputs(
    tracks: Sequence[Track], weights_hashes: Sequence[Collection[str]]
) -> set[str]:
    """Return the ``tracks`` that the shipped weights both separated and were trained on.

    ``weights_hashes`` has one entry per track. A hash cannot locate any other weights file.
    """
    if not (any(weights_hashes) and (path := resolve_weights_path(None)).exists()):
        return set()
    pairs = zip(tracks, weights_hashes, strict=True)
    return _match_training_data({path}, [t for t, hashes in pairs if hash_file(path) in hashes])


def _match_training_data(weights_paths: set[Path], tracks: Sequence[Track]) -> set[str]:
    titles, singers = set[str](), set[str]()
    for record in map(training_record, weights_paths):
        files = record.get("files", [])
        # A file named "instrument - Artist - Title" is a stem of the track "Artist - Title".
        source_titles = [name.partition(" - ")[2] for name in files if name.count(" - ") > 1]
        titles.update(map(_normalize_name, [*record["tracks"], *files, *source_titles]))
        singers.update(map(_normalize_name, record["singers"]))
    return {
        track.name
        for track in tracks
        if _normalize_name(track.title) in titles
        or (track.singer and _normalize_name(track.singer) in singers)
    }


def _normalize_name(name: str) -> str:
    """Ignore case, punctuation and Unicode normalization form, which copying files may change."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", name).casefold())
    return " ".join(words) or name


def _find_weights(value: object, depth: int = _MAX_DEPTH) -> Iterator[Path]:
    if isinstance(value, type):
        return
    if isinstance(value, LearnedPrior):
        yield resolve_weights_path(value.weights)
    elif isinstance(value, MelodyExtractor):
        yield from value.weights_paths
    if depth:
        state = value.keywords if isinstance(value, partial) else getattr(value, "__dict__", value)
        items = list(state.values()) if isinstance(state, Mapping) else state
        for item in items if isinstance(items, list | tuple) else ():
            yield from _find_weights(item, depth - 1)
