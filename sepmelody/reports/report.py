"""Printing and exporting a comparison."""

from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path

import pandas as pd
lazy from jinja2 import Environment, PackageLoader

from sepmelody import __version__
from sepmelody.errors import SettingsError
from sepmelody.metrics.registry import SOURCES
from sepmelody.outputs.exports import check_export_path, write_export
from sepmelody.reports import formats, tables
from sepmelody.reports.comparison import Comparison, compare
from sepmelody.reports.labels import format_count, shorten_paths
from sepmelody.reports.summary import summarise
from sepmelody.runtime.paths import expand_user_path
from sepmelody.types import PathName
lazy from sepmelody.display.player import render_ab_player, render_ab_player_assets
lazy from sepmelody.display.plots import embed_image
lazy from sepmelody.reports.audio_examples import SAMPLE_RATE, load_audio_examples
lazy from sepmelody.reports.plots import describe_figure, draw, encode_figure

_FIGURE_SUFFIXES = (".pdf", ".svg", ".png")
EXPORT_SUFFIXES = (".tex", ".md", ".csv", ".html", *_FIGURE_SUFFIXES)


def check_exports(exports: Sequence[PathName], tracks_path: Path | None = None) -> None:
    """Reject an unknown format, or a path that may not be replaced, before any work."""
    for path in map(expand_user_path, exports):
        if path.suffix.lower() not in EXPORT_SUFFIXES:
            raise SettingsError(f"Cannot export {path}: use {', '.join(EXPORT_SUFFIXES)}.")
        if tracks_path and path.resolve() == tracks_path.resolve():
            raise SettingsError(f"{path} is given to both --export and --tracks.")
    for name in [*exports, *filter(None, [tracks_path])]:
        check_export_path(name)


def report(
    rows: pd.DataFrame,
    *,
    title: str = "Results",
    baseline: str | None = None,
    measures: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    against: str | None = None,
    intervals: bool = False,
    exports: Sequence[PathName] = (),
) -> str:
    """Return a text table of :func:`load_results`' rows, and write each of ``exports``.

    An export's suffix selects its format. ``intervals`` adds a table of 95% intervals and p values.
    ``against`` is the swept number on the figure's x axis, and ``title`` is the HTML page's title.
    :func:`~sepmelody.reports.comparison.compare` describes the other options.
    """
    check_exports(exports)
    comparison = compare(rows, baseline=baseline, measures=measures, rename=rename)
    score_tables = [tables.build_score_table(comparison)]
    if intervals:
        score_tables.append(tables.build_interval_table(comparison))

    def render_export(suffix: str) -> bytes:
        if suffix in _FIGURE_SUFFIXES:
            return encode_figure(draw(comparison, against), suffix[1:])
        if suffix == ".html":
            text = _render_page(title, comparison, against)
        elif suffix == ".csv":
            summary = comparison.summary
            if not measures:  # all metrics, with corrected p values for those in the table
                p_values = summary[["dataset", "setting", "measure", "p_holm"]]
                summary = summarise(rows, comparison.baseline).merge(p_values, how="left")
            text = formats.render_csv(summary.merge(comparison.counts, how="right"))
        else:
            render = formats.render_latex if suffix == ".tex" else formats.render_markdown
            text = "\n".join(map(render, score_tables))
        return text.encode("utf-8", "replace")

    contents = {path: render_export(path.suffix.lower()) for path in map(expand_user_path, exports)}
    for path, data in contents.items():
        write_export(path, data)
    printed_tables = filter(None, [*score_tables, tables.build_status_table(comparison)])
    return "\n".join(map(formats.render_text, printed_tables))


def _render_page(title: str, comparison: Comparison, against: str | None) -> str:
    """Return a self-contained HTML page."""
    scores = tables.build_score_table(comparison)
    omissions = tables.build_omission_table(comparison), tables.build_status_table(comparison)
    figure = caption = ""
    if not comparison.summary.empty:
        caption = describe_figure(comparison, against)
        svg = encode_figure(draw(comparison, against), "svg")
        figure = embed_image(svg, "svg+xml", " ".join([f"Plot of {caption}", *scores.conclusions]))
    track_counts = comparison.rows.groupby("dataset")["track"].nunique()
    environment = Environment(loader=PackageLoader("sepmelody.reports", ""), autoescape=True)
    return environment.get_template("page.html").render(
        title=shorten_paths(title),
        datasets=[
            f"{name} ({format_count(track_counts[label], 'track')})"
            for label, name in comparison.datasets.items()
        ],
        date=date.today().isoformat(),
        version=__version__,
        scores=formats.render_html(scores),
        omissions=[formats.render_html(table) for table in omissions if table],
        figure=figure,
        caption=caption,
        players=[
            (example.title, render_ab_player(example.groups, SAMPLE_RATE, example.start_s))
            for example in load_audio_examples(comparison)
        ],
        player_assets=render_ab_player_assets(),
        has_stem_metric=any(name.startswith((*SOURCES, "stems_")) for name in comparison.metrics),
        intervals=formats.render_html(tables.build_interval_table(comparison)),
    )
