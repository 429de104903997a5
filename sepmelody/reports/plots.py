"""A comparison's figure, one journal column wide: the scores above their paired differences."""

import io
import logging
import re
import textwrap
import warnings
from collections.abc import Sequence
from math import ceil
from typing import Any
from unicodedata import east_asian_width

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FixedLocator, Locator, MaxNLocator

from sepmelody.display.plots import add_fallback_fonts
from sepmelody.errors import SettingsError
from sepmelody.io.files import replace_surrogates
from sepmelody.reports.comparison import Comparison
from sepmelody.reports.labels import find_swept_values, remove_keys
from sepmelody.reports.summary import DIFFERENCE_COLUMNS, average_seeds, select_finished
from sepmelody.reports.tables import TRAINING_MARK, format_marks
from sepmelody.types import Array

log = logging.getLogger(__name__)
COLUMN_WIDTH_INCHES = 3.35  # 85 mm
_MAX_STRIP_COLUMNS = 3
_DIGIT_WIDTH_EM, _TICK_GAP_EM = 0.64, 0.4
# The colorblind-safe palette of Okabe and Ito. The markers distinguish series in grayscale.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^Dv<>P"
_STYLE: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 7.5,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "text.parse_math": False,  # a "$" in a label is literal
    "text.usetex": False,
    "savefig.bbox": None,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.hashsalt": "sepmelody",
}
_METADATA: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def draw(comparison: Comparison, against: str | None = None) -> Figure:
    """Plot each dataset's first metric, and each setting's paired difference from the baseline.

    The x axis is the swept number ``against``; by default, the one with the most values. Without a
    swept number, the scores are a strip plot. Bars and bands are 95% intervals.
    """
    scores = comparison.primary_scores
    if scores.empty:
        raise SettingsError("There is nothing to draw: no track has scores from every setting.")
    key, points = _select_x_axis(comparison, scores, against)
    top = _split_panels(points, ["panel", "measure"] if key else ["dataset"])
    bottom = _split_panels(scores.dropna(subset="baseline"), ["dataset"])
    if key:
        legend_rows = _choose_grid(points["series"].nunique())[0]
        heights = [_choose_grid(len(top))[0] * 1.5 + 0.15 * legend_rows + 0.1]
    else:
        heights = [_compute_strips_height(comparison, top)]
    heights += [_compute_strips_height(comparison, bottom) + 0.15] if bottom else []
    with rc_context(_STYLE):
        figure = Figure((COLUMN_WIDTH_INCHES, sum(heights)), dpi=150, layout="constrained")
        subfigures = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).ravel()
        if key:
            _draw_curves(subfigures[0], comparison, top, key)
        else:
            _draw_strips(subfigures[0], comparison, top, paired=False)
        if bottom:
            _draw_strips(subfigures[1], comparison, bottom, paired=True)
        add_fallback_fonts(figure)
    return figure


def describe_figure(comparison: Comparison, against: str | None = None) -> str:
    """Return the caption of :func:`draw`'s figure."""
    scores = comparison.primary_scores
    key, points = _select_x_axis(comparison, scores, against)
    headings = " and ".join(scores["measure"].map(comparison.headings).unique())
    text = f"{headings} of each setting, with one dot per track."
    if key:
        text = f"{headings} against {comparison.rename.get(key, key)}."
        text += " A horizontal line is a setting without that number." * points["x"].hasnans
    if scores["baseline"].count():
        baseline = comparison.settings[comparison.baseline]
        text += f" Below: each track's difference from {baseline} in blue, and the table's marks."
    aggregates = " or ".join(scores["aggregate"].unique())
    return (
        f"{text} Solid markers show the {aggregates} over tracks, with its 95% bootstrap interval."
    )


def encode_figure(figure: Figure, format: str) -> bytes:
    """Encode ``figure`` as pdf, svg or png. Without timestamps, the bytes are reproducible.

    If no installed font has one of its characters, an SVG leaves its text to the viewer's fonts.
    """
    buffer = io.BytesIO()
    missing = add_fallback_fonts(figure)
    if missing and format != "svg":
        log.warning(
            "No installed font has the characters %s, so the %s figure shows boxes. "
            "Install a font such as Noto Sans CJK, or use --rename.",
            missing,
            format.upper(),
        )
    style: dict[Any, Any] = _STYLE | {"svg.fonttype": "none" if missing else "path"}
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=format, dpi=300, metadata=_METADATA.get(format))
    return buffer.getvalue()


def _select_x_axis(
    comparison: Comparison, scores: pd.DataFrame, against: str | None
) -> tuple[str | None, pd.DataFrame]:
    """Return the key on the x axis, and ``scores`` with the columns x, series and panel."""
    settings, datasets = (find_swept_values(comparison.rows, by) for by in ("setting", "dataset"))
    records = [datasets[row.dataset] | settings[row.setting] for row in scores.itertuples()]
    values = pd.DataFrame(records, scores.index)
    counts = values.nunique().loc[lambda counts: counts > 1]
    if against is None and counts.empty:
        return None, scores
    requested = against or counts.idxmax()
    key = next((key for key in counts.index if f".{requested}".endswith(f".{key}")), None)
    if key is None:
        keys = ", ".join(counts.index) or "none"
        raise SettingsError(f"No number called {against} was swept. The swept ones are: {keys}.")
    panels, series = (scores[by].apply(remove_keys, args=(key,)) for by in ("dataset", "setting"))
    return key, scores.assign(x=values[key], panel=panels, series=series)


def _draw_curves(
    figure: SubFigure, comparison: Comparison, panels: Sequence[pd.DataFrame], key: str
) -> None:
    points, rename = pd.concat(panels), comparison.rename
    names = list(points["series"].unique())
    handles = dict[str, Any]()
    for ax, panel in zip(_create_axes(figure, len(panels)), panels, strict=True):
        for name, series in panel.groupby("series", sort=False):
            index = names.index(name)
            curve = series.dropna(subset="x")
            color, marker = _COLORS[index % len(_COLORS)], _MARKERS[index % len(_MARKERS)]
            cycle_count = index // len(_COLORS)  # each reuse of a color adds a dot to the dashes
            dashes = (0, (4, 1.5, *(1, 1.5) * cycle_count))
            for level in series["value"][series["x"].isna()]:  # a setting without this key
                handles[name] = ax.axhline(level, color=color, linestyle=dashes, linewidth=0.8)
            if len(curve):
                x, value, low, high = curve.sort_values("x")[["x", "value", "low", "high"]].T.values
                style = dashes if cycle_count else "-"
                handles[name] = ax.plot(x, value, color=color, marker=marker, linestyle=style)[0]
                ax.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)
        _set_x_scale(ax, np.unique(points["x"].dropna()))
        ax.set_title(_wrap_label(comparison.format_dataset(panel["panel"].iloc[0]), 22))
        ax.set_xlabel(replace_surrogates(rename.get(key, key)))
        ax.set_ylabel(replace_surrogates(comparison.headings[panel["measure"].iloc[0]]))
    if len(names) > 1:
        seen = set(points["series"][points["heard"] > 0])
        texts = {name: comparison.format_setting(name) for name in handles}
        labels = [_wrap_label(texts[name], 24) + TRAINING_MARK * (name in seen) for name in texts]
        options: dict[str, Any] = {"ncols": 2, "frameon": False, "handlelength": 2.6}
        figure.legend(handles.values(), labels, loc="outside upper center", **options)


def _set_x_scale(ax: Axes, values: Array) -> None:
    """Put ticks at ``values``, on a logarithmic axis if that spaces them more evenly."""

    def compute_min_gap() -> float:
        gaps = np.diff(ax.xaxis.get_transform().transform(values))
        return float(gaps.min() / gaps.sum())

    if len(values) > 2:
        linear_gap = compute_min_gap()
        if values[0] > 0:
            ax.set_xscale("log")
        else:  # linear between 0 and the value nearest to it
            ax.set_xscale("symlog", linthresh=np.abs(values[values != 0]).min(), linscale=0.7)
        if compute_min_gap() <= 2 * linear_gap:
            ax.set_xscale("linear")
        ax.autoscale(axis="x")  # recompute the margins on the final scale
    ax.xaxis.set_major_locator(_SpacedLocator(values))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(FixedLocator(list(values)))
    ax.xaxis.set_minor_formatter("")


class _SpacedLocator(Locator):
    """Ticks at the ``values`` whose labels do not overlap, at the axes' width when it is drawn."""

    def __init__(self, values: Array) -> None:
        self._values = values

    def __call__(self) -> list[float]:
        assert isinstance(self.axis, Axis)
        ax, values = self.axis.axes, self._values
        points = np.column_stack([values, np.zeros(len(values))])
        pixels_per_em = _STYLE["font.size"] * ax.figure.dpi / 72
        centers_em = ax.get_xaxis_transform().transform(points)[:, 0] / pixels_per_em
        ticks, end_em = [], -np.inf
        for value, center_em in zip(values, centers_em, strict=True):
            label = f"{value:g}"  # a decimal point is half as wide as a digit
            half_width_em = (
                _DIGIT_WIDTH_EM * (len(label) - label.count(".") / 2) + _TICK_GAP_EM
            ) / 2
            if center_em - half_width_em >= end_em:
                ticks.append(float(value))
                end_em = center_em + half_width_em
        return ticks


def _draw_strips(
    figure: SubFigure, comparison: Comparison, panels: Sequence[pd.DataFrame], *, paired: bool
) -> None:
    """Draw one dot per track, behind each setting's aggregate and interval."""
    strips = _lay_out_strips(comparison, panels)
    column_count = _choose_grid(len(panels), _MAX_STRIP_COLUMNS)[1]
    keys = DIFFERENCE_COLUMNS if paired else ("value", "low", "high")
    axes = _create_axes(figure, len(panels), column_count, sharey=True)
    for ax, panel in zip(axes, panels, strict=True):
        dataset, name = panel.iloc[0][["dataset", "measure"]]
        scores = average_seeds(select_finished(comparison.rows, dataset), comparison.metrics[name])
        if paired:
            scores = scores.sub(scores[comparison.baseline], axis=0)
            ax.axvline(0, color="#777777", linewidth=0.6)
        jitter = np.random.default_rng(0).uniform(-0.05, 0.05, len(scores))
        for row in panel.to_dict("records"):
            y, (value, low, high) = strips["center"][row["setting"]], map(row.get, keys)
            ax.scatter(scores[row["setting"]], y + jitter, 4, _COLORS[0], alpha=0.35, lw=0)
            ax.plot([low, high], [y, y], color="black")
            ax.plot(value, y, "o", color="black")
            marks = format_marks(
                row["p_holm"] if paired else np.nan, row["direction"], row["heard"]
            )
            ax.text(1, y, marks, transform=ax.get_yaxis_transform(), va="center")
        ax.set_yticks(strips["center"], strips["text"])
        ax.set_ylim(strips["end"].max(), 0)
        ax.xaxis.set_major_locator(MaxNLocator(6 - column_count, steps=[1, 2, 5, 10]))
        ax.set_title(_wrap_label(comparison.datasets[dataset], 36 // column_count))
        ax.set_xlabel("Δ " * paired + replace_surrogates(comparison.headings[name]))
    if paired:
        baseline = comparison.settings[comparison.baseline]
        figure.suptitle(_wrap_label(f"Paired differences from {baseline}", 56), fontsize=7.5)


def _lay_out_strips(comparison: Comparison, panels: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return each setting's wrapped ``text``, and its strip's ``center`` and ``end`` in inches."""
    names = pd.Series(comparison.settings)
    width = 18 if len(panels) > 1 else 26
    texts = names[names.index.isin(pd.concat(panels)["setting"])].apply(_wrap_label, width=width)
    heights = 0.19 + 0.12 * texts.str.count("\n")
    ends = heights.cumsum()
    return pd.DataFrame({"text": texts, "center": ends - heights / 2, "end": ends})


def _compute_strips_height(comparison: Comparison, panels: Sequence[pd.DataFrame]) -> float:
    row_count = _choose_grid(len(panels), _MAX_STRIP_COLUMNS)[0]
    return row_count * (0.7 + _lay_out_strips(comparison, panels)["end"].max())


def _split_panels(scores: pd.DataFrame, by: list[str]) -> list[pd.DataFrame]:
    return [panel for _, panel in scores.groupby(by, sort=False)]


def _choose_grid(count: int, max_columns: int = 2) -> tuple[int, int]:
    row_count = ceil(count / max_columns)
    return row_count, ceil(count / row_count)


def _create_axes(
    figure: SubFigure, count: int, max_columns: int = 2, sharey: bool = False
) -> list[Axes]:
    axes = figure.subplots(*_choose_grid(count, max_columns), squeeze=False, sharey=sharey).ravel()
    for unused in axes[count:]:
        unused.remove()
    return list(axes[:count])


def _wrap_label(text: str, width: int) -> str:
    """Wrap ``text`` to ``width`` characters. A long word breaks after "=" or "." if possible."""
    wide_count = sum(east_asian_width(character) in "WF" for character in text)
    width = max(width * len(text) // max(len(text) + wide_count, 1), 1)  # these are twice as wide
    lines = [""]
    for word in replace_surrogates(text).split():
        separator = " "
        for token in re.split(r"(?<=[=.])(?!\d)", word) if len(word) > width else [word]:
            if len(lines[-1] + separator + token) <= width:
                lines[-1] += separator + token
            else:
                lines += textwrap.wrap(token, width)
            separator = ""
    return "\n".join(lines).strip()
