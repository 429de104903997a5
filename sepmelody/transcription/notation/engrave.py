"""Engraving with Verovio, as SVG that needs no browser or music font, and as HTML and PDF pages."""

import json
import re
import threading
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from typing import Any
from unicodedata import east_asian_width

lazy import typst
lazy import verovio

from sepmelody.errors import OutputError, SettingsError
from sepmelody.settings import PAPERS_MM
from sepmelody.transcription.notation.musicxml import format_musicxml, sanitize_text
from sepmelody.transcription.notation.score import Score

_VEROVIO_LOCK = threading.Lock()  # Verovio has global state
_PAGE_WIDTH, _MAX_PAGE_HEIGHT, _MARGIN = 2400, 60_000, 130  # in page units of 0.1 mm
_STAFF_PERCENT = 88  # printed staff height, relative to Verovio's 7.2 mm
# The header is in SVG user units, relative to the top left corner of the music.
_USER_UNITS = 10  # per page unit
_HEADER_HEIGHT, _TITLE_Y, _BYLINE_Y = 1500, -950, -250
_TITLE_SIZE, _TEXT_SIZE, _NOTE_SIZE = 720, 405, 720
_LETTER_WIDTH_EM = 0.5
_NOTE_GLYPH, _DOT_GLYPH = "ECA5", "ECB7"  # SMuFL metronome marks
_VEROVIO_OPTIONS = {
    "header": "none",
    "footer": "none",
    "svgViewBox": True,
    "svgFormatRaw": True,  # renderers other than browsers treat indentation as text
    "smuflTextFont": "none",
    "xmlIdChecksum": True,  # deterministic element ids
    "breaks": "smart",  # a section starts a new system, unless the previous one would be too short
    "breaksNoWidow": True,
    "multiRestStyle": "block",
    "spacingSystem": 6,
    "lyricTopMinMargin": 4.5,  # avoids most collisions with beams
    "defaultTopMargin": 0.8,
    "lyricLineThickness": 0.15,
    "lyricWordSpace": 2.4,  # the fallback font may be wider than Verovio's Times
    "pageMarginTop": _MARGIN + _HEADER_HEIGHT // _USER_UNITS,
    **{f"pageMargin{side}": _MARGIN for side in ("Left", "Right", "Bottom")},
}
_FONT_FAMILIES = "Times New Roman, Times, Liberation Serif, Libertinus Serif, serif"
_MUSIC_GROUP = re.compile(r'<g class="page-margin"[^>]*>')
_PLACEHOLDER = re.compile(r'(class="[^"]*placeholder[^>]*>)<ellipse[^>]*>')  # hidden only by CSS
# Verovio sets accidentals and elisions in chord symbols, headings and lyrics in its music font.
_SMUFL_TEXT = re.compile(r'<tspan font-family="Leipzig" font-size="(\d+)px">([^<]*)')
_SMUFL_TO_UNICODE = str.maketrans("\uea64\uea65\uea66\ue260\ue261\ue262\ue551", "♭♮♯♭♮♯_")
_SMUFL_TO_TEXT_SCALE = 9 / 16
# User text is passed as JSON data, so Typst never interprets it as markup.
_TYPST_TEMPLATE = b"""
#let sheet = json(bytes(sys.inputs.sheet))
#set document(title: sheet.title, author: sheet.artist, date: none)
#set page(width: sheet.width * 1mm, height: sheet.height * 1mm, margin: 0mm)
#for svg in sheet.pages { page(image(bytes(svg), format: "svg", width: 100%, height: 100%)) }
"""


def render_svg(score: Score, width: int = _PAGE_WIDTH) -> str:
    """Return the whole score as one SVG image on white. ``width`` is in units of 0.1 mm."""
    y, pages = 0, []
    for page in _run_verovio(score, width, _MAX_PAGE_HEIGHT, adjustPageHeight=True):
        height = int(page.partition('viewBox="')[2].partition('"')[0].split()[3])
        pages.append(f'<svg y="{y}" width="{width}" height="{height}"{page.removeprefix("<svg")}')
        y += height
    size = f'width="{width * 0.4:g}" height="{y * 0.4:g}" viewBox="0 0 {width} {y}"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{background}\n{"".join(pages)}</svg>\n'


def render_pages(score: Score, paper: str) -> list[str]:
    """Return one SVG image per page of size ``paper``."""
    if paper not in PAPERS_MM:
        raise SettingsError(f"paper is {paper!r}. Use {' or '.join(PAPERS_MM)}.")
    width, height = (round(side_mm * 1000 / _STAFF_PERCENT) for side_mm in PAPERS_MM[paper])
    return _run_verovio(score, width, height, justifyVertically=True, justificationMaxVertical=0.15)


def render_html(pages: Sequence[str], title: str, paper: str) -> str:
    """Return an HTML document that prints each SVG image on one page of size ``paper``."""
    width, height = PAPERS_MM[paper]
    style = (
        f"@page {{ size: {width}mm {height}mm; margin: 0 }} body {{ margin: 0 }} "
        f"body > svg {{ display: block; break-inside: avoid; "
        f"width: {width}mm; height: {height - 1}mm }}"
    )
    head = f'<meta charset="utf-8"><title>{escape(title)}</title><style>{style}</style>'
    return f"<!doctype html>\n<html><head>{head}</head><body>\n{''.join(pages)}</body></html>\n"


def render_pdf(pages: Sequence[str], title: str, artist: str, paper: str) -> bytes:
    """Return a vector PDF with embedded fonts, with one page per SVG image."""
    width, height = PAPERS_MM[paper]
    sheet = {"pages": pages, "title": title, "artist": artist, "width": width, "height": height}
    text = json.dumps(sheet, ensure_ascii=False).encode("utf-8", "replace").decode()
    return typst.compile(_TYPST_TEMPLATE, sys_inputs={"sheet": text})


def _run_verovio(score: Score, width: int, height: int, **options: Any) -> list[str]:
    # Verovio ignores print-object="no" on a chord's degrees, and would print them twice.
    musicxml = re.sub(r"(?s)<degree .*?</degree>", "", format_musicxml(score, tempo_mark=False))
    with _VEROVIO_LOCK:
        verovio.enableLog(verovio.LOG_ERROR)
        verovio.setDefaultResourcePath(str(files("verovio") / "data"))  # the path is thread-local
        toolkit = verovio.toolkit()
        toolkit.setOptions(_VEROVIO_OPTIONS | {"pageWidth": width, "pageHeight": height} | options)
        if not toolkit.loadData(musicxml):
            raise OutputError(f"Verovio could not parse the MusicXML of {score.title!r}.")
        pages = [toolkit.renderToSVG(index + 1) for index in range(toolkit.getPageCount())]
    header_width = (width - 2 * _MARGIN) * _USER_UNITS
    headers = (_draw_header(score, index + 1, header_width) for index in range(len(pages)))
    return list(map(_postprocess_page, pages, headers, strict=True))


def _postprocess_page(page: str, header: str) -> str:
    def replace_smufl_text(match: re.Match[str]) -> str:
        size = round(int(match[1]) * _SMUFL_TO_TEXT_SCALE)
        return f'<tspan font-size="{size}px">{match[2].translate(_SMUFL_TO_UNICODE)}'

    page = page[page.index("<svg") :].replace('"Times, serif"', f'"{_FONT_FAMILIES}"', 1)
    page = _SMUFL_TEXT.sub(replace_smufl_text, _PLACEHOLDER.sub(r"\1", page))
    return _MUSIC_GROUP.sub(lambda match: match[0] + header, page, count=1)


def _draw_header(score: Score, page_number: int, width: int) -> str:
    """Return the title, artist and tempo mark in SVG.

    Verovio's header omits the artist, and its tempo mark lies under the chords in a web font.
    """
    if page_number > 1:
        running_title = f"{score.title}, page {page_number}"
        return _draw_text(running_title, width, _TITLE_Y, _TEXT_SIZE, "end", width)
    title = _draw_text(score.title, width // 2, _TITLE_Y, _TITLE_SIZE, "middle", width)
    artist = _draw_text(score.artist, width, _BYLINE_Y, _TEXT_SIZE, "end", 0.7 * width)
    x, tempo_mark = 0, ""
    for glyph in [_NOTE_GLYPH, _DOT_GLYPH] if score.metre.is_compound else [_NOTE_GLYPH]:
        source = (files("verovio") / "data" / "Leipzig" / f"{glyph}.xml").read_text()
        outline = source[source.index("<path") : source.index("</g>")]
        transform = f"translate({x}, {_BYLINE_Y - _NOTE_SIZE // 8}) scale({_NOTE_SIZE / 1000})"
        tempo_mark += f'<g class="tempoNote" transform="{transform}">{outline}</g>'
        x += _NOTE_SIZE * (4 if glyph == _NOTE_GLYPH else 2) // 10
    text = f"= {round(score.tempo)}" + ", Swing" * score.swing
    tempo_mark += _draw_text(text, x + _TEXT_SIZE // 10, _BYLINE_Y, _TEXT_SIZE, "start", 10_000)
    return f'{title}{artist}<g class="tempo">{tempo_mark}</g>'


def _draw_text(text: str, x: int, y: int, max_size: int, anchor: str, max_width: float) -> str:
    width_em = _LETTER_WIDTH_EM * sum(1 + (east_asian_width(char) in "WF") for char in text)
    style = f'font-size="{min(max_size, max_width / max(width_em, 1)):.0f}" text-anchor="{anchor}"'
    return f'<text x="{x}" y="{y}" {style}>{escape(sanitize_text(text))}</text>'
