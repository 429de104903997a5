"""Rendering a table as plain text, Markdown, LaTeX, HTML or CSV, with user text escaped."""

import html
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import pandas as pd
from tabulate import tabulate

from sepmelody.reports.tables import BETTER_MARK, TRAINING_MARK, WORSE_MARK, Cell, Column, Table

# In characters: a terminal, a paper's text block, and one of its two columns.
_TERMINAL_WIDTH, _PAGE_WIDTH, _COLUMN_WIDTH = 100, 88, 42
_GREEK_LETTERS = "αβγδεζηθκλμνξπρστφχψωΓΔΘΛΠΣΦΨΩ"
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi "
    "chi psi omega Gamma Delta Theta Lambda Pi Sigma Phi Psi Omega"
).split()
_LATEX_MARKS = {BETTER_MARK: r"\bigtriangleup", WORSE_MARK: r"\bigtriangledown"}
_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "†": r"\dag{}",
        **{mark: f"${command}$" for mark, command in _LATEX_MARKS.items()},
        **{character: f"${character}$" for character in "<>"},
        **{character: f"{{{character}}}" for character in "[]*"},  # or a preceding \\ parses them
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{c: f"$\\{name}$" for c, name in zip(_GREEK_LETTERS, _GREEK_NAMES, strict=True)},
    }
)


def render_text(table: Table) -> str:
    blocks = []
    for columns in _split_columns(table, _TERMINAL_WIDTH):
        groups = [c.group * (i == 0) for run in _group_columns(columns) for i, c in enumerate(run)]
        headings = [
            f"{_sanitize_text(group)}\n{_sanitize_text(c.heading)}" if any(groups) else c.heading
            for group, c in zip(groups, columns, strict=True)
        ]
        blocks.append(_tabulate_cells(columns, headings, map(_align_marks, columns), "simple"))
    blocks[:0] = (textwrap.fill(_sanitize_text(x), _TERMINAL_WIDTH) for x in table.conclusions)
    caption = [textwrap.fill(sentence, _TERMINAL_WIDTH) for sentence in table.caption]
    return "\n".join(["\n\n".join(blocks), *caption, ""])


def _align_marks(column: Column) -> list[str]:
    width = max((len(cell.marks) for cell in column.cells), default=0)
    return [_sanitize_text(c.text) + c.spread_suffix + c.marks.ljust(width) for c in column.cells]


def render_markdown(table: Table) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*|<>&!~$#]|(?<!\w)_|\](?=[(\[])", r"\\\g<0>", _sanitize_text(text))

    def render_cell(cell: Cell) -> str:
        text = ("**{}**" if cell.bold else "{}").format(escape_text(cell.text))
        return text + cell.spread_suffix + escape_text(cell.marks)

    columns = table.columns
    headings = [escape_text(f"{c.group}: {c.heading}" if c.group else c.heading) for c in columns]
    cells = [list(map(render_cell, column.cells)) for column in columns]
    body = _tabulate_cells(columns, headings, cells, "pipe")
    paragraphs = [*map(escape_text, table.conclusions), body, escape_text(_join_caption(table))]
    return "\n\n".join(paragraphs) + "\n"


def render_latex(table: Table) -> str:
    """Return one float. It needs no package, and uses the rules of booktabs if that is loaded."""
    blocks = list(_split_columns(table, _PAGE_WIDTH))
    environment = "table*" if max(map(_measure_width, blocks)) > _COLUMN_WIDTH else "table"
    lines = [
        *(f"% {_escape_latex(paragraph)}" for paragraph in table.conclusions),
        rf"\begin{{{environment}}}",
        r"\centering\small\setlength{\tabcolsep}{5.5pt}\renewcommand{\arraystretch}{1.15}",
        "".join(rf"\providecommand{{\{rule}rule}}{{\hline}}" for rule in ("top", "mid", "bottom")),
        rf"\caption{{{_escape_latex(_join_caption(table))}}}\smallskip",
        "\\par\\medskip\n".join(map(_render_tabular, blocks)) + rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def _render_tabular(columns: Sequence[Column]) -> str:
    def render_cell(cell: Cell) -> str:
        text = (r"\textbf{{{}}}" if cell.bold else "{}").format(_escape_latex(cell.text))
        text += rf"{{\scriptsize$\pm${cell.spread}}}" * bool(cell.spread)
        marks = cell.marks.translate(str.maketrans(_LATEX_MARKS | {TRAINING_MARK: r"\dagger"}))
        return rf"{text}\rlap{{$^{{{marks}}}$}}" if marks else text

    groups = ("".join("r" if c.numeric else "l" for c in run) for run in _group_columns(columns))
    layout = r"@{\hspace{2em}}".join(groups) + r"@{\hspace{1em}}"  # space for the last marks
    frame = _to_data_frame(columns, _escape_latex, render_cell)
    return frame.to_latex(index=False, escape=False, column_format=layout, multicolumn_format="c")


def _escape_latex(text: str) -> str:
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", _sanitize_text(text).translate(_LATEX_ESCAPES))


def render_html(table: Table) -> str:
    def render_cell(cell: Cell) -> str:
        text = ("<b>{}</b>" if cell.bold else "{}").format(html.escape(_sanitize_text(cell.text)))
        return text + cell.spread_suffix + f"<sup>{cell.marks}</sup>" * bool(cell.marks)

    frame = _to_data_frame(table.columns, html.escape, render_cell)
    body = frame.to_html(index=False, escape=False, border=0)
    label_count = sum(not column.numeric for column in table.columns)
    caption = html.escape(_join_caption(table))
    paragraphs = "".join(f"<p>{html.escape(_sanitize_text(x))}</p>" for x in table.conclusions)
    return (
        f'{paragraphs}<figure data-labels="{label_count}"><div tabindex="0">{body}</div>'
        f"<figcaption>{caption}</figcaption></figure>"
    )


def render_csv(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    return str(frame.map(escape_formula).to_csv(index=False, lineterminator="\n"))


def _tabulate_cells(
    columns: Sequence[Column], headings: Sequence[str], cells: Iterable[Sequence[str]], style: str
) -> str:
    rows = list(zip(*cells, strict=True))
    alignments = ["right" if column.numeric else "left" for column in columns] if rows else None
    options: dict[str, Any] = {"disable_numparse": True, "preserve_whitespace": True}
    return tabulate(rows, headings, style, colalign=alignments, **options)


def _to_data_frame(
    columns: Sequence[Column], escape: Callable[[str], str], render_cell: Callable[[Cell], str]
) -> pd.DataFrame:
    frame = pd.DataFrame([list(map(render_cell, column.cells)) for column in columns]).T
    groups, headings = [escape(c.group) for c in columns], [escape(c.heading) for c in columns]
    frame.columns = pd.MultiIndex.from_arrays([groups, headings]) if any(groups) else headings
    return frame


def _group_columns(columns: Sequence[Column]) -> list[list[Column]]:
    return [list(run) for _, run in groupby(columns, lambda column: column.group)]


def _split_columns(table: Table, max_width: int) -> Iterator[list[Column]]:
    """Split a wide table into blocks that repeat the row labels, between datasets if possible."""
    block = labels = [column for column in table.columns if not column.group]
    for group in _group_columns(table.columns[len(labels) :]):
        is_narrow = _measure_width(labels + group) <= max_width
        for columns in [group] if is_narrow else [[column] for column in group]:
            if block != labels and _measure_width(block + columns) > max_width:
                yield block
                block = labels
            block = block + columns
    yield block


def _measure_width(columns: Sequence[Column]) -> int:
    return sum(
        2 + max([len(column.heading), *(len(cell.text + cell.spread) + 1 for cell in column.cells)])
        for column in columns
    )


def _join_caption(table: Table) -> str:
    has_bold = any(cell.bold for column in table.columns for cell in column.cells)
    return " ".join([*table.caption, *["The best is in bold."] * has_bold])


def _sanitize_text(text: str) -> str:
    """Collapse whitespace, and replace control characters and undecodable bytes."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))
