"""Parsing of plain-text lyrics with titles, section headings, chord lines and repeat marks."""

import codecs
import html
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from typing import NamedTuple

from sepmelody.errors import AnnotationError
from sepmelody.runtime.paths import expand_user_path
from sepmelody.types import PathName

_MAX_WORDS = 20_000  # about three hours of singing
_WORD_LIMIT_MESSAGE = f"exceeds the limit of {_MAX_WORDS:,} words."
_MAX_BYTES = 1 << 20
_MAX_WORD_LENGTH = 200
_MAX_HEADING_LENGTH = 120
_MAX_TITLE_LINES = 2  # title and artist

_REPEAT_MARK = re.compile(
    r"(?i)(?:^|(?<=\D )|[(\[])(?:repeat )?(?:[x\xd7] ?([2-9])|([2-9]) ?[x\xd7])(?=\W*$)"
)
_SECTION_NAME = (
    r"(?:(?:1st|2nd|3rd|\dth|first|second|third|last|final) )?(?:(?:pre|post)[- ]?)?"
    r"(?:verse|chorus|refrain|bridge|intro|outro|interlude|instrumental|(?:guitar )?solo|hook|coda"
    r"|strophe|couplet|pont|verso|estrofa|coro|estribillo|puente|strofa|ritornello|refrão)"
    r"(?: ?\d+| [ivx]+| one| two| three| four)?"
)
_ANNOTATION = r"(?:\([^()]*\)|\[[^\[\]]*\]|[-\u2013\u2014] \w+(?: \S+){0,3}?)"
_AMBIGUOUS_HEADING = re.compile(  # section names that are also common words
    r"(?:[Ss]olo|[Bb]ridge|[Hh]ook|[Cc]oda|[Pp]ont|[Cc]oro|[Pp]uente)"
    r"(?: ?\([^()\d]*\))?[!?.,\u2026]*"
)
_HEADING_LINES = [
    re.compile(r"[\s#*_]*[\[{]([^\[\]{}]*)[\]}][\s*_:]*"),
    re.compile(rf"(?i)\W*((?:repeat (?:the )?)?{_SECTION_NAME})\W*"),
    # With a performer or a direction: "Verse 1 (John)", "Chorus - all".
    re.compile(rf"(?i)[\s#*_]*(?!(?:solo|bridge|hook) ?-)({_SECTION_NAME} ?{_ANNOTATION})[\s*_:]*"),
]
_INLINE_HEADING = re.compile(rf"(?i)\W*({_SECTION_NAME})(?:\]:?|:)\s+(\S.*)")
_BRACKETED = re.compile(r"\[[^\[\]]*\]")  # inline chords, comments and LRC timestamps
_CHORD = (
    r"\(?[A-G][#b♯♭]?(?:maj|min|dim|aug|sus|add|[mM+°ø]|[#b♯♭/]?\d|\([#b♯♭\w,]+\))*+"
    r"(?:/[A-G][#b♯♭]?)?\)?|N\.?C\.?"
)
_CHORD_LINE = re.compile(rf"(?!Am?$)[-|:/%. ]*+(?:(?:{_CHORD})(?:[-|:/%. ]++|$))++")
_LETTER_LINE = re.compile(r"[A-G](?:[-. ]+[A-G])*\.?")  # either chords or sung letter names
_METADATA_LINE = re.compile(
    r"(?i)\[(?:ar|ti|al|au|by|lr|re|ve|id|la|tool|length|offset|#) ?:.*\]|\[\d+:[\d:.,]+\]"  # LRC
    r"|\W*capo\b.{0,8}\d.{0,12}|(?:key|tuning|tempo|bpm|title|artist|album) ?:.*"
    r"|[a-g]?[#b]? ?\|.*---.*"  # tablature
)
_LRC_TIME = re.compile(r"\[(\d+):(\d\d(?:[.:,]\d+)?)\]")
_LEADING_TIME = re.compile(r"^\s*\(?\d+(?::\d\d)+(?:[.,]\d+)?\)?(?:\s+-?|$)")
_CUE_TIMES = re.compile(r"\s*[\d:]+[.,]\d+ ?--> ?\d.*")  # SubRip and WebVTT
_CUE_MARKUP = re.compile(r"</?[a-z][^<>]*>|\{\\[^{}]*\}|[♪♫]")
_WORD_TIME = re.compile(r"<\d[\d:.]*>")  # enhanced LRC and WebVTT
_NON_PRINTING = re.compile(r"[\x00-\x08\x0e-\x1f\x7f\xad\u200b\u2060\ufeff]")


class Line(NamedTuple):
    """A line of the lyrics, split at whitespace."""

    words: tuple[str, ...]
    line_number: int  # in the file, from 1
    heading: str = ""  # set on the first line of a section
    optional: bool = False  # a possible title or implied repeat, which is dropped unless sung
    # Set if the line may be an annotation. Unless it is sung, it is replaced by this heading.
    fallback_heading: str | None = None


@dataclass
class _Section:
    heading: str = ""
    repeat_count: int = 1
    lines: list[Line] = field(default_factory=list)  # a blank line has no words

    @property
    def key(self) -> str:
        """The normalized heading, equal for a section and its repeats. Verses keep their number."""
        key = re.sub(r"^repeat (the )?|(?:[:(\[]| - ).*|[-\s]", "", self.heading.lower())
        return key if key.startswith("verse") else key.rstrip("0123456789")


def read_lyrics(path: PathName) -> list[Line]:
    """Read and parse a text file in UTF-8, UTF-16 or Windows-1252."""
    try:
        with expand_user_path(path).open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise AnnotationError(f"{path}: {error.strerror}.") from error
    if len(data) > _MAX_BYTES:
        raise AnnotationError(f"{path}: exceeds the limit of 1 MiB for lyrics.")
    text = _decode_text(data)
    if text is None or re.search(r"\0|\A\s*(\{\\rtf|%PDF|(?i:<!doctype|<html|<\?xml))", text):
        raise AnnotationError(f"{path}: is not plain text in UTF-8, UTF-16 or Windows-1252.")
    return parse_lyrics(text, str(path))


def _decode_text(data: bytes) -> str | None:
    """Return None if ``data`` has none of the supported encodings."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    with suppress(UnicodeDecodeError):
        return data.decode("utf-8-sig")
    # Windows-1252 decodes almost any bytes, but only other scripts give long non-ASCII runs.
    text = data.decode("cp1252", "replace")
    return None if re.search(r"\ufffd|(?:(?![\0-\x7f])\w){5}", text) else text


def parse_lyrics(text: str, name: str = "lyrics") -> list[Line]:
    """Return the lines in sung order, with repeats expanded. ``name`` prefixes error messages."""
    if re.search(r"(?m)^#BPM:", text):
        raise AnnotationError(f"{name}: is an UltraStar chart. Provide the lyrics as plain text.")
    lines, word_count = [], 0
    for line in _expand_repeats(_parse_sections(text, name)):
        lines.append(line)
        if max(map(len, line.words)) > _MAX_WORD_LENGTH:
            cause = f"a word exceeds {_MAX_WORD_LENGTH} characters. Separate words with spaces."
            raise AnnotationError(f"{name}, line {line.line_number}: {cause}")
        if (word_count := word_count + len(line.words)) > _MAX_WORDS:
            raise AnnotationError(f"{name}: {_WORD_LIMIT_MESSAGE}")
    if not any(char.isalnum() for line in lines for word in line.words for char in word):
        raise AnnotationError(f"{name}: contains no words.")
    return lines


def _remove_timestamps(text: str) -> list[tuple[int, str]]:
    """Return (line_number, text) in sung order, without the syntax of subtitle and LRC files."""
    lines = list(enumerate(_WORD_TIME.sub("", text).splitlines(), 1))
    if any(_CUE_TIMES.fullmatch(line) for _, line in lines):
        cue_lines, in_cue = [], False
        for line_number, line in lines:
            if in_cue and line.strip():
                cue_lines.append((line_number, html.unescape(_CUE_MARKUP.sub("", line))))
            else:
                in_cue = bool(_CUE_TIMES.fullmatch(line))
        return cue_lines
    if any(
        _LRC_TIME.match(line, match.end()) for _, line in lines if (match := _LRC_TIME.match(line))
    ):
        # Compressed LRC lists a repeated line once, with all of its times.
        timed = [
            (
                int(minutes),
                float(re.sub("[:,]", ".", seconds)),
                line_number,
                _LRC_TIME.sub("", line),
            )
            for line_number, line in lines
            for minutes, seconds in _LRC_TIME.findall(line)
        ]
        return [(line_number, line) for _, _, line_number, line in sorted(timed)]
    nonblank = [line for _, line in lines if line.strip()]
    if sum(bool(_LEADING_TIME.match(line)) for line in nonblank) >= max(len(nonblank) / 2, 2):
        return [(number, _LEADING_TIME.sub("", line)) for number, line in lines]
    return lines


def _find_ambiguous_lines(lines: list[str]) -> dict[int, str]:
    """Return the fallback heading, by index, of each line that is either sung or an annotation.

    Such a line is an annotation if the text has unambiguous annotations of the same form.
    """
    stripped = [_split_repeat_mark(" ".join(line.split()))[0] for line in lines]
    has_chords = any(_CHORD_LINE.fullmatch(s) and not _LETTER_LINE.fullmatch(s) for s in stripped)
    has_bare_headings = any(
        re.fullmatch(_SECTION_NAME, line, re.I) and not _AMBIGUOUS_HEADING.fullmatch(line)
        for line in stripped
    )
    headings = {}
    for index, line in enumerate(stripped):
        starts_paragraph = index == 0 or not stripped[index - 1]
        if _AMBIGUOUS_HEADING.fullmatch(line) and not (has_bare_headings and starts_paragraph):
            headings[index] = line.rstrip("!?.,\u2026")
        elif _LETTER_LINE.fullmatch(line) and _CHORD_LINE.fullmatch(line):
            is_alphabet = len(letters := re.sub(r"\W", "", line)) > 2 and letters in "ABCDEFG"
            if is_alphabet or not (has_chords or "  " in lines[index].strip()):
                headings[index] = ""
    return headings


def _parse_sections(text: str, name: str) -> list[_Section]:
    sections, line_count = [_Section()], 0
    raw_lines = _remove_timestamps(unicodedata.normalize("NFC", _NON_PRINTING.sub("", text)))
    fallback_headings = _find_ambiguous_lines([line for _, line in raw_lines])
    for index, (line_number, raw_line) in enumerate(raw_lines):
        content, repeat_count = _split_repeat_mark(" ".join(raw_line.split()))
        heading, fallback_heading = "", fallback_headings.get(index)
        if fallback_heading is None:
            if _CHORD_LINE.fullmatch(content) or _METADATA_LINE.fullmatch(content):
                continue
            heading, content = _split_heading(content)
        if heading:
            sections.append(_Section(heading, repeat_count))
        words = tuple(_BRACKETED.sub("", content).split())
        lines = sections[-1].lines
        previous_length = len(lines)
        if words and not re.fullmatch(r"[-=_*~#\s]+", content):  # a horizontal rule is blank
            line = Line(words, line_number, fallback_heading=fallback_heading)
            lines += [line] * (1 if heading else repeat_count)
        elif repeat_count > 1 and not heading:
            lines += _get_first_paragraph(lines[::-1])[::-1] * (repeat_count - 1)
        elif not heading and all(line.words for line in lines[-1:]):
            lines.append(Line((), line_number))
        if (line_count := line_count + len(lines) - previous_length) > 2 * _MAX_WORDS:
            raise AnnotationError(f"{name}: {_WORD_LIMIT_MESSAGE}")
    return sections


def _split_repeat_mark(line: str) -> tuple[str, int]:
    """Return ``line`` without a trailing mark such as ``(x2)``, and the repeat count."""
    if not (mark := _REPEAT_MARK.search(line, max(len(line) - 20, 0))):
        return line, 1
    content = line[: mark.start()].strip()
    return content + "]" * (content.count("[") > content.count("]")), int(mark[1] or mark[2])


def _split_heading(line: str) -> tuple[str, str]:
    """Return the section heading and the remaining text. Either may be empty."""
    for pattern in _HEADING_LINES if len(line) <= _MAX_HEADING_LENGTH else ():
        if (match := pattern.fullmatch(line)) and not re.fullmatch(r"[\d:.]+[:.]\d+", match[1]):
            return match[1].strip(), ""
    if match := _INLINE_HEADING.fullmatch(line):
        return match[1], "" if _CHORD_LINE.fullmatch(match[2]) else match[2]
    return "", line


def _expand_repeats(sections: list[_Section]) -> Iterator[Line]:
    """Yield the non-blank lines with repeated sections expanded and possible titles marked."""
    lines_by_key: dict[str, list[Line]] = {}
    for section in sections:
        lines = [line for line in section.lines if line.words]
        paragraph = _get_first_paragraph(section.lines)
        earlier = lines_by_key.get(section.key, [])
        if not section.heading:
            line_count = sum(bool(line.words) for other in sections for line in other.lines)
            is_title = len(paragraph) <= _MAX_TITLE_LINES and line_count > len(paragraph)
            yield from _mark_optional(lines, range(len(paragraph) * is_title))
        elif earlier and not (lines and section.lines[0].words):
            # Lines after a blank line may belong to this section or to the next one.
            required_count = 0 if lines else len(_get_first_paragraph(earlier))
            repeated = [line for line in earlier if line.words]
            repeated = _mark_optional(repeated, range(required_count, len(repeated)))
            yield from _add_heading(repeated, section) * section.repeat_count + lines
        else:
            lines_by_key[section.key] = section.lines if lines else earlier
            yield from _add_heading(paragraph, section) * section.repeat_count
            yield from lines[len(paragraph) :]


def _get_first_paragraph(lines: list[Line]) -> list[Line]:
    return list(takewhile(lambda line: line.words, dropwhile(lambda line: not line.words, lines)))


def _mark_optional(lines: list[Line], indices: range) -> list[Line]:
    return [line._replace(optional=index in indices) for index, line in enumerate(lines)]


def _add_heading(lines: list[Line], section: _Section) -> list[Line]:
    heading = re.sub(r"(?i)^repeat (the )?", "", section.heading)
    return [line._replace(heading=heading) for line in lines[:1]] + lines[1:]
