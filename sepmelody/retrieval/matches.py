"""Search results: the ranked songs, each with the current path of its file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from sepmelody.display.plots import plot_alignment
from sepmelody.errors import SettingsError
from sepmelody.retrieval.alignment import ContourLibrary
from sepmelody.retrieval.contour import CONTOUR_DTYPE, REST, TRACK_RATE, is_same_recording
from sepmelody.retrieval.interface import Hits
from sepmelody.retrieval.store import FileState, IndexedSong
from sepmelody.types import Array

_DUPLICATE_RANK_RADIUS = 20  # two files of one recording have similar ranks


@dataclass(frozen=True)
class Match:
    """A song, and the interval of it that best matches the query."""

    path: Path
    score: float  # 1 is a perfect match
    start_s: float
    end_s: float
    artist: str | None
    title: str | None
    file_state: FileState  # "ok", or "changed" or "missing" since indexing
    description: Array = field(repr=False, compare=False)  # the song's descriptor


@dataclass(frozen=True, eq=False)
class Matches(Sequence[Match]):
    """A sequence of :class:`Match`, best first."""

    matches: Sequence[Match]
    convincing: bool = False  # the first match is above the confidence threshold
    message: str | None = None  # why there is no match, or no convincing one
    unsearched: int = 0  # the number of songs that only another matcher has indexed
    query: Array | None = field(default=None, repr=False)
    decisive: bool = False  # the first match is above the early-stop threshold of a live query

    def __len__(self) -> int:
        return len(self.matches)

    def __getitem__(self, index: Any) -> Any:
        return self.matches[index]

    def plot(self, rank: int = 0, ax: Axes | None = None) -> Axes:
        """Plot the query's pitch, time-warped and transposed onto the match at ``rank``."""
        if self.query is None or rank >= len(self) or self.query.dtype != CONTOUR_DTYPE:
            raise SettingsError(f"There is no melody match at rank={rank} to plot.")
        match = self.matches[rank]
        times = match.description["frame"] / TRACK_RATE
        in_excerpt = (times > match.start_s - 2) & (times < match.end_s + 2)
        song, times = match.description[in_excerpt], times[in_excerpt]
        path = ContourLibrary([song]).find_best_path(self.query)
        shift_cents = np.median(song["cents"][path] - self.query["cents"])
        song_midi, query_midi = (
            np.where(contour["flags"] & REST, np.nan, (contour["cents"] + shift) / 100)
            for contour, shift in ((song, 0), (self.query, shift_cents))
        )
        title = match.title or match.path.stem
        return plot_alignment((times, song_midi), (times[path], query_midi), title, ax)


def rank_matches(
    hits: Hits, songs: Sequence[IndexedSong], descriptors: Sequence[Array]
) -> Iterator[Match]:
    """Yield the songs with a positive score, best first.

    A retagged or transcoded file is a new song in the index. If the old file is gone, the two are
    yielded once, with the new path.
    """
    order = np.argsort(-hits.score, kind="stable")[: np.count_nonzero(hits.score > 0)].tolist()
    locate_file = cache(lambda index: songs[index].locate_file())
    yielded = set()

    def find_replacement(rank: int, descriptor: Array) -> int:
        for index in order[max(rank - _DUPLICATE_RANK_RADIUS, 0) : rank + _DUPLICATE_RANK_RADIUS]:
            if locate_file(index)[1] == "ok" and _is_duplicate(descriptor, descriptors[index]):
                return index
        return order[rank]

    for rank, index in enumerate(order):
        descriptor = descriptors[index]
        current = index if locate_file(index)[1] == "ok" else find_replacement(rank, descriptor)
        if current not in yielded:
            yielded.add(current)
            path, state = locate_file(current)
            song = songs[current]
            score, start_s, end_s = (float(values[index]) for values in hits[:3])
            yield Match(path, score, start_s, end_s, song.artist, song.title, state, descriptor)


def _is_duplicate(first: Array, second: Array) -> bool:
    if first.dtype == CONTOUR_DTYPE:
        return is_same_recording(first, second)
    return first.tobytes() == second.tobytes()
