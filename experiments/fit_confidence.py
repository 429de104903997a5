"""Measure the true- and false-positive rates of the melody matcher's confidence test.

The singers are split into two halves. `--fit` fits the confidence model on the first half. The
tables show the second half, then all singers. Contours and match statistics are cached in RESULTS.
"""

import argparse
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize
from scipy.special import expit

from sepmelody import retrieval
from sepmelody.datasets import search
from sepmelody.errors import UnusableQueryError
from sepmelody.io.decode import load
from sepmelody.io.files import write_text
from sepmelody.io.midi import MidiMelody
from sepmelody.retrieval.alignment import ConfidenceModel, MatchStatistics
from sepmelody.retrieval.contour import CONTOUR_RATE, MAX_QUERY_S
from sepmelody.retrieval.interface import open_audio_or_midi
from sepmelody.retrieval.melody_matcher import MelodyMatcher
from sepmelody.runtime.hashing import hash_files, hash_json
from sepmelody.synth.notes import generate_melody
from sepmelody.types import Array, Audio, Note

MATCHER, CPU = MelodyMatcher(), torch.device("cpu")
MIN_QUERY_S = 4.5  # a shorter query is never convincing
QBSH_SONG_COUNT = 48
# These Essen melodies are also in MIR-QBSH, so retrieving them would not be an error.
DUPLICATE_SONGS = ("distractor 00547", "distractor 00434")
TARGET_FALSE_POSITIVE_RATE = 0.008  # per condition; leaves a margin below 2%
CONDITION_KEYS = ["present", "queries", "library", "songs", "seconds"]
TRIALS = [  # query set, song pool, library size, query durations in s
    *(("hums", "MIDI", size, (MIN_QUERY_S, 6, MAX_QUERY_S)) for size in (1, 4, 24, 2022)),
    *(("generated", "generated", size, (MIN_QUERY_S, 6, 8)) for size in (1, 4)),
    ("sung lines", "recordings", 67, (MIN_QUERY_S, MAX_QUERY_S)),
    ("phrases", "recordings", 67, (8, MAX_QUERY_S)),
    *(("solo voices", "recordings", size, (MIN_QUERY_S, 8, MAX_QUERY_S)) for size in (2, 67)),
    ("solo voices", "MIDI", 2022, (8, MAX_QUERY_S)),
    ("hums", "recordings", 67, (MIN_QUERY_S, MAX_QUERY_S)),
    ("hums", "MIDI", 8016, (MAX_QUERY_S,)),
]


class QueryContour(NamedTuple):
    """A query's contour, with its singer and its relevance judgments."""

    singer: str
    contour: Array
    relevant_songs: list[str]
    excluded_songs: list[str]


class ContourCache:
    """Caches the contours of songs and queries in a directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)

    def load_contour(self, item: search.SearchItem, describe=MATCHER.describe) -> Array:
        """Return the contour of `item`, which is empty if it has no melody."""
        path = self.directory / f"{hash_json([hash_files(item.files), item.content_key])}.npy"
        if not path.exists():
            try:
                with open_audio_or_midi(item.load()) as source:
                    np.save(path, describe(source, CPU))
            except UnusableQueryError:
                np.save(path, np.zeros(0, MATCHER.frame))
        return np.load(path)

    def load_queries(self, queries, get_singer) -> list[QueryContour]:
        """Return the contours of the `queries` that have a melody."""
        return [
            QueryContour(get_singer(query), contour, query.relevant_songs, query.excluded_songs)
            for query in queries
            if len(contour := self.load_contour(query, MATCHER.describe_query))
        ]


def get_qbsh_singer(query: search.Query) -> str:
    return query.name.rpartition("/")[0]


def list_solo_queries(directory: Path) -> Iterator[search.Query]:
    """Yield the first minute of each file, as three queries of 20 s."""
    for path, start_s in product(sorted(directory.rglob("*.*")), (0, 20, 40)):

        def load_excerpt(path=path, start_s=start_s) -> Audio:
            audio = load(path)
            start, stop = (time_s * audio.sample_rate for time_s in (start_s, start_s + 20))
            padded = torch.nn.functional.pad(audio.samples, (0, stop))
            return Audio(padded[:, start:stop], audio.sample_rate)

        yield search.Query(path.stem, load_excerpt, [path], str(start_s), relevant_songs=[])


def mirror_song(song: search.SearchItem, time_sign: int, pitch_sign: int) -> search.SearchItem:
    """Return the retrograde of `song` if `time_sign` is -1, inverted if `pitch_sign` is -1."""

    def load_melody() -> MidiMelody:
        notes = np.array(song.load().parts[0])
        spans = np.sort(time_sign * notes[:, :2])
        rows = np.column_stack([spans - spans.min(), 66 + pitch_sign * (notes[:, 2] - 66)])
        return MidiMelody([sorted(map(Note._make, rows.tolist()))])

    key = f"{time_sign} {pitch_sign}"
    return search.SearchItem(f"{song.name} {key}", load_melody, song.files, key)


def generate_random_walk(seed: int) -> search.Query:
    """Return a random walk on a scale. Such melodies are similar, so they are hard negatives."""

    def load_melody() -> MidiMelody:
        rng = np.random.default_rng(seed)
        notes = generate_melody(60, 60, rng.uniform(0.3, 0.6), rng)
        return MidiMelody([notes if seed < 24 else search.perturb_notes(notes, "humanized", rng)])

    return search.Query(f"walk {seed}", load_melody, (), f"walk {seed}", relevant_songs=[])


class TrialRunner:
    """Runs each query set against libraries drawn from the song pools."""

    def __init__(self, data: Path, contours: ContourCache) -> None:
        qbsh = search.load_qbsh(data / "mir-qbsh", data / "essen")
        sung = search.load_query_list(data / "sung", [data / "train/karaoke", data / "songs"])
        charts = search.load_phrase_queries(
            data / "songs", per_song=12, seconds=MAX_QUERY_S, style="humanized"
        )
        midi_songs = [song for song in qbsh.songs if song.name not in DUPLICATE_SONGS]
        targets, essen = midi_songs[:QBSH_SONG_COUNT], midi_songs[QBSH_SONG_COUNT:]
        mirrors = product(((1, -1), (-1, 1), (-1, -1)), essen)
        essen += [mirror_song(song, *signs) for signs, song in mirrors]
        walks = [generate_random_walk(seed) for seed in range(424)]
        pools = {"QBSH": targets, "MIDI": essen, "recordings": sung.songs, "generated": walks[:24]}
        self.pools = {pool: [song.name for song in songs] for pool, songs in pools.items()}
        songs_by_name = {song.name: song for songs in pools.values() for song in songs}
        self.get_contour = cache(lambda name: contours.load_contour(songs_by_name[name]))
        query_sets = {
            "hums": (qbsh.queries, get_qbsh_singer),
            "solo voices": (list_solo_queries(data / "train/voices"), lambda query: query.name),
            "sung lines": (sung.queries, lambda query: query.files[0].name.split("_")[0]),
            "phrases": (charts.queries, lambda query: query.relevant_songs[0]),
            "generated": (walks[24:], lambda query: query.name),
        }
        self.queries = {name: contours.load_queries(*pair) for name, pair in query_sets.items()}

    def run_trial(self, query_set: str, pool: str, size: int, durations_s) -> Iterator[dict]:
        """Search at each duration without the relevant song, and with it if there is one."""
        queries, rng = self.queries[query_set], np.random.default_rng(0)
        singers = sorted({query.singer for query in queries})
        get_library = lru_cache(4)(lambda names: MATCHER.library([*map(self.get_contour, names)]))
        cases = [(False, duration_s) for duration_s in durations_s]
        if queries[0].relevant_songs and (query_set, pool) != ("hums", "recordings"):
            cases += [(True, duration_s) for duration_s in durations_s if duration_s >= 8]
        for query, (present, duration_s) in product(queries, cases):
            names = self._select_songs(query, pool, size, present, rng)
            contour = query.contour[: round(duration_s * CONTOUR_RATE)]
            hits, statistics = get_library(names).score_songs(contour)
            if not present or names[hits.score.argmax()] in query.relevant_songs:
                condition = present, query_set, pool, size, duration_s
                row = dict(zip(CONDITION_KEYS, condition, strict=True)) | statistics._asdict()
                yield row | {"held_out": singers.index(query.singer) % 2 == 1}

    def _select_songs(self, query: QueryContour, pool: str, size: int, present: bool, rng) -> tuple:
        relevant = query.relevant_songs
        names = [name for name in self.pools[pool] if name not in query.excluded_songs]
        if pool == "MIDI":  # add the odd or the even QBSH songs, so only two libraries are built
            is_odd = bool(relevant) and int(relevant[0]) % 2 == 1
            names[:0] = [n for n in self.pools["QBSH"] if (int(n) % 2 == is_odd) == present]
        if size >= 24:
            return tuple(name for name in names[:size] if present or name not in relevant)
        distractors = rng.permutation([name for name in names[:24] if name not in relevant])
        return (*relevant[:present], *distractors.tolist())[:size]


def compute_margins(model: ConfidenceModel, rows: pd.DataFrame) -> Array:
    columns = (rows[name].to_numpy() for name in MatchStatistics._fields)
    return model.compute_margin(MatchStatistics(*columns))


def fit_model(rows: pd.DataFrame) -> ConfidenceModel:
    """Maximize the true-positive rate, penalizing each condition's excess false positives."""
    groups = rows.groupby(CONDITION_KEYS)
    condition, present = groups.ngroup().to_numpy(), groups["present"].first().to_numpy()
    counts = np.bincount(condition)

    def compute_loss(parameters: Array, temperature: float) -> float:
        margins = compute_margins(ConfidenceModel(*parameters), rows)
        rates = np.bincount(condition, expit(margins / temperature)) / counts
        excess = np.maximum(rates - TARGET_FALSE_POSITIVE_RATE, 0)[~present]
        return counts[~present] @ excess**2 - 2 * np.average(rates, weights=counts * present)

    parameters = np.array([-1, -0.3, 0.3, 0, 0])
    for temperature in (0.05, 0.02):
        parameters = minimize(compute_loss, parameters, (temperature,)).x
    return ConfidenceModel(*parameters.round(2).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--results", type=Path, default="results/confidence")
    parser.add_argument("--fit", action="store_true", help="fit the model instead of the defaults")
    arguments = parser.parse_args()
    source_hash = hash_files(sorted(Path(retrieval.__file__).parent.glob("*.py")))
    directory = arguments.results / hash_json([MATCHER.compute_model_id(), source_hash])
    get_runner, tables = cache(lambda: TrialRunner(arguments.data, ContourCache(directory))), []
    for trial in TRIALS:
        if not (path := directory / f"{hash_json(trial)}.csv").exists():
            write_text(path, pd.DataFrame(get_runner().run_trial(*trial)).to_csv(index=False))
        tables.append(pd.read_csv(path))
    rows = pd.concat(tables)
    print(model := fit_model(rows[~rows["held_out"]]) if arguments.fit else ConfidenceModel())
    rows["convincing"] = 100.0 * (compute_margins(model, rows) > 0)
    for singers, subset in (("held-out", rows[rows["held_out"]]), ("all", rows)):
        for present, title in ((False, "searches for an absent song"), (True, "correct results")):
            selected, index = subset[subset["present"] == present], CONDITION_KEYS[1:-1]
            table = selected.pivot_table("convincing", index, "seconds")
            table["searches"] = selected.groupby(CONDITION_KEYS[1:]).size().groupby(index).max()
            print(f"\nConvincing, in percent of {title}, for {singers} singers")
            print(table.to_string(float_format="%.1f", na_rep=""))


if __name__ == "__main__":
    main()
