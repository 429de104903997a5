"""Compare the early-stopping rules of `--listen`: python experiments/evaluate_live_query.py DATA.

Each query's contour is searched after 5 s, after each further second, and in full.
"""

import sys
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from fit_confidence import DUPLICATE_SONGS, MATCHER, QBSH_SONG_COUNT, ContourCache, get_qbsh_singer

from sepmelody.datasets.search import load_qbsh
from sepmelody.retrieval.contour import CONTOUR_RATE, MAX_QUERY_FRAMES
from sepmelody.retrieval.live_query import FIRST_SEARCH_S


def apply_stopping_rules(library, contour):
    """Return the hits and the stopping time in seconds under each rule."""
    contour = contour[:MAX_QUERY_FRAMES]
    duration_s = len(contour) / CONTOUR_RATE
    match_prefix = cache(lambda time_s: library.match(contour[: round(time_s * CONTOUR_RATE)]))
    times_s = range(FIRST_SEARCH_S, round(duration_s))
    stop_times_s = {
        "single search": duration_s,
        "stop if convincing": next((t for t in times_s if match_prefix(t).convincing), duration_s),
        "stop if decisive": next((t for t in times_s if match_prefix(t).decisive), duration_s),
    }
    return {rule: (match_prefix(time_s), time_s) for rule, time_s in stop_times_s.items()}


def run_trials(data, contours):
    qbsh = load_qbsh(data / "mir-qbsh", data / "essen")
    midi_songs = [song for song in qbsh.songs if song.name not in DUPLICATE_SONGS]
    targets, distractors = midi_songs[:QBSH_SONG_COUNT], midi_songs[QBSH_SONG_COUNT:]
    queries = contours.load_queries(qbsh.queries, get_qbsh_singer)
    for size, parity in product((24, 2022), (0, 1)):  # a library has the even or the odd targets
        songs = ([song for song in targets if int(song.name) % 2 == parity] + distractors)[:size]
        library = MATCHER.library([*map(contours.load_contour, songs)])
        present = [query for query in queries if int(query.relevant_songs[0]) % 2 == parity]
        absent = [query for query in queries if int(query.relevant_songs[0]) % 2 != parity]
        cases = [("present", query.contour, query.relevant_songs) for query in present]
        cases += [("absent", query.contour, []) for query in absent]
        if size == 24:  # MIR-QBSH's queries last 8 s, and a longer query is tested more often
            pairs = zip(absent[::2], absent[1::2], strict=False)
            joined = [np.r_[a.contour, b.contour] for a, b in pairs if a.singer == b.singer]
            cases += [("absent, two queries concatenated", contour, []) for contour in joined]
        for case, contour, relevant_songs in cases:
            for rule, (hits, time_s) in apply_stopping_rules(library, contour).items():
                is_correct = songs[hits.score.argmax()].name in relevant_songs
                yield {
                    "songs": size,
                    "case": case,
                    "rule": rule,
                    "searches": 1,
                    "false positives": hits.convincing and not is_correct,
                    "true positives": hits.convincing and is_correct,
                    "seconds": time_s,
                }


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        rows = pd.DataFrame(run_trials(Path(sys.argv[1]), ContourCache(Path(directory))))
    table = rows.groupby(["songs", "case", "rule"]).sum()
    table["seconds"] /= table["searches"]
    print(table.to_string(float_format="%.1f"))
