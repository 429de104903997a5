"""Audio excerpts for a report's players: the reference beside each setting's estimate."""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sepmelody.datasets.directory import (
    INSTRUMENT_STEMS,
    VOCAL_STEMS,
    drop_redundant_stems,
    find_stems,
    zip_blocks,
)
from sepmelody.errors import SepmelodyError
from sepmelody.evaluation.scoring import sum_stems
from sepmelody.io.decode import open_audio
from sepmelody.metrics.registry import Metric
from sepmelody.reports.comparison import Comparison
from sepmelody.reports.summary import average_seeds, select_finished
from sepmelody.separation.precomputed import find_sibling_stems, select_best_formats
from sepmelody.types import Array

log = logging.getLogger(__name__)
SAMPLE_RATE = 32_000
_EXCERPT_S = 10


class AudioExample(NamedTuple):
    """One excerpt of a track, as groups of named (channels, samples) at ``SAMPLE_RATE``."""

    title: str
    start_s: int
    groups: dict[str, dict[str, Array]]


def load_audio_examples(comparison: Comparison) -> Iterator[AudioExample]:
    """Yield each dataset's best and worst track by its first metric, among those with stems."""
    first_metrics = comparison.primary_scores.groupby("dataset", sort=False)["measure"].first()
    for dataset, metric in first_metrics.map(Metric).items():
        rows = select_finished(comparison.rows, dataset)
        means = metric.sign * average_seeds(rows, metric).mean(axis=1)
        ranked = means[means.index.isin(rows.dropna(subset="stems")["track"])].sort_values().index
        extremes = [(", best track", -1), (", worst track", 0)] if len(ranked) > 1 else [("", 0)]
        for role, index in extremes[: len(ranked)]:
            span, groups = _load_groups(comparison, rows[rows["track"] == ranked[index]], metric)
            title = f"{comparison.datasets[dataset]}{role}: {ranked[index]}"
            title += f", with each setting's {comparison.headings[metric.name]}"
            if groups["Vocals"]:
                yield AudioExample(title, span.start // SAMPLE_RATE, groups)


def _load_groups(
    comparison: Comparison, rows: pd.DataFrame, metric: Metric
) -> tuple[range, dict[str, dict[str, Array]]]:
    """Load one track's reference and estimates. A setting contributes its first seed."""
    versions = [("Reference", "", directory) for directory in rows["reference"].dropna().iloc[:1]]
    for row in rows.dropna(subset="stems").drop_duplicates("setting").to_dict("records"):
        score = f" ({metric.format_value(row[metric.column])})" * pd.notna(row[metric.column])
        versions.append((comparison.settings[row["setting"]], score, row["stems"]))
    span = range(0)
    excerpts = []
    other_groups: dict[str, dict[str, Array]] = {}
    for name, score, path in versions:
        try:
            if "vocals" in (stems := _find_stem_files(Path(path))):
                span = span or _find_loudest_span(stems["vocals"])
                excerpts.append((name, score, *_read_excerpt(drop_redundant_stems(stems), span)))
                for stem in filter(stems.__contains__, INSTRUMENT_STEMS):
                    excerpt = _read_excerpt({"vocals": stems[stem]}, span)[0]
                    other_groups.setdefault(stem.capitalize(), {})[name] = excerpt
        except SepmelodyError as error:
            log.warning("The page does not play %s: %s", name, error)
    groups = {"Vocals": {name + score: vocals for name, score, vocals, _ in excerpts}}
    groups |= {stem: group for stem, group in other_groups.items() if group.keys() != {"Reference"}}
    mixtures = [vocals + other for _, _, vocals, other in excerpts if other is not None]
    if mixtures:
        groups["Accompaniment"] = {
            name: mixtures[0] - vocals if accompaniment is None else accompaniment
            for name, _, vocals, accompaniment in excerpts
        }
        groups["Both"] = {"Mixture": mixtures[0]}
    return span, groups


def _find_stem_files(path: Path) -> dict[str, Path]:
    """``path`` is one track's directory, or its vocal file in a directory of several tracks."""
    if path.is_file():
        return find_sibling_stems(path)
    return find_stems(select_best_formats(sorted(path.glob("*"))))


def _read_seconds(path: Path) -> Iterator[Array]:
    with open_audio(path) as stream:
        yield from (block for (block,) in zip_blocks([stream], SAMPLE_RATE, SAMPLE_RATE))


def _find_loudest_span(path: Path) -> range:
    """Return the sample range of the excerpt with the most energy. It starts on a whole second."""
    energies, lengths = np.array([(np.square(x).sum(), x.shape[1]) for x in _read_seconds(path)]).T
    start_s = int(np.convolve(energies, np.ones(min(_EXCERPT_S, len(energies))), "valid").argmax())
    return range(start_s * SAMPLE_RATE, int(lengths[: start_s + _EXCERPT_S].sum()))


def _read_excerpt(stems: dict[str, Path], span: range) -> tuple[Array, Array | None]:
    """Return the stereo vocals, and the accompaniment if ``stems`` has any."""
    start_s = span.start // SAMPLE_RATE
    blocks = []
    for path in stems.values():
        seconds = list(islice(_read_seconds(path), start_s, start_s + _EXCERPT_S))
        blocks.append(np.hstack(seconds or [np.zeros((1, 0))]))
    vocals, accompaniment = sum_stems(stems, blocks, 2, len(span))
    return vocals, None if stems.keys() <= set(VOCAL_STEMS) else accompaniment
