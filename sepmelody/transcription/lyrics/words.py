"""Time-aligned words and syllables, and their assignment to notes (text underlay)."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

from sepmelody.types import Note

_ONSET_TOLERANCE_S = 0.6  # between a syllable and its note
_HYPHENS = "-\u2010\u2011"


class Syllable(NamedTuple):
    """An aligned syllable. Its onset is that of its vowel, like the onset of a sung note."""

    text: str
    onset_s: float
    offset_s: float


class Word(NamedTuple):
    """A whitespace-delimited token. Punctuation and unsung words have no syllables or duration."""

    onset_s: float
    offset_s: float
    text: str
    syllables: tuple[Syllable, ...] = ()
    line: int = 0  # index into the lines of the lyrics, with repeats expanded
    heading: str = ""  # set on the first word of a section
    fits: bool = True  # False if the line is unsung or its alignment cost is high


class Lyric(NamedTuple):
    """The text that starts on one note."""

    text: str  # one syllable, or several that share the note
    hyphen: bool = False  # the word continues on a later note
    starts_line: bool = False
    heading: str = ""  # set on the first note of a section, such as "Chorus"


class LineSyllable(NamedTuple):
    """A syllable with its position in the lyrics. The last three fields are as in ``Lyric``."""

    syllable: Syllable
    line_index: int
    hyphen: bool
    starts_line: bool
    heading: str


def get_syllable_onsets(words: Iterable[Word]) -> list[float]:
    """Return the syllable onsets, in seconds, of the words whose ``fits`` is true."""
    return [syllable.onset_s for word in words if word.fits for syllable in word.syllables]


def group_lines(words: Iterable[Word]) -> list[list[Word]]:
    return [list(line) for _, line in groupby(words, lambda word: word.line)]


def group_sung_lines(words: Iterable[Word]) -> list[list[Word]]:
    """Group ``words`` by line, omitting lines that have no aligned syllable."""
    return [line for line in group_lines(words) if any(word.syllables for word in line)]


def iter_syllables(words: Sequence[Word]) -> Iterator[LineSyllable]:
    """Yield the aligned syllables in order. A heading on an unsung line moves to the next line."""
    heading = ""
    for line in group_lines(words):
        heading = line[0].heading or heading
        syllables: list[tuple[Syllable, bool]] = []
        for word in line:
            last = len(word.syllables) - 1
            syllables += [(syllable, index < last) for index, syllable in enumerate(word.syllables)]
            if syllables and not word.syllables and not any(map(str.isalnum, word.text)):
                previous = syllables.pop()[0]  # punctuation attaches to the preceding syllable
                syllables.append((previous._replace(text=f"{previous.text}\xa0{word.text}"), False))
        for index, (syllable, hyphen) in enumerate(syllables):
            yield LineSyllable(syllable, line[0].line, hyphen, index == 0, heading)
            heading = ""


def assign_lyrics(words: Sequence[Word], notes: Sequence[Note]) -> list[Lyric | None]:
    """Return the text that starts on each note, or None for a melisma or a note without text."""
    syllables = list(iter_syllables(words))
    note_indices = _assign_note_indices(syllables, notes)
    lyrics: list[Lyric | None] = [None] * len(notes)
    for index, pairs in groupby(zip(note_indices, syllables, strict=False), lambda pair: pair[0]):
        group = [item for _, item in pairs]
        text = "".join(item.syllable.text + " " * (not item.hyphen) for item in group).strip()
        heading = next((item.heading for item in group if item.heading), "")
        hyphen = group[-1].hyphen
        lyrics[index] = Lyric(text.rstrip(_HYPHENS * hyphen), hyphen, group[0].starts_line, heading)
    return lyrics


class _Matching(NamedTuple):
    """A linked list of (syllable, note) pairs, last pair first, with their total score."""

    score: float = 0.0
    syllable_index: int = -1
    note_index: int = -1
    previous: _Matching | None = None


def match_notes(syllables: Sequence[Syllable], notes: Sequence[Note]) -> list[int | None]:
    """Return each syllable's note index, or None, in the best monotonic one-to-one matching.

    Dynamic programming maximizes the sum over pairs of ``1 - |onset difference| / tolerance``.
    """
    onsets = [note.onset_s for note in notes]
    best = [_Matching()]  # best[n] uses only notes[:n]; the last entry applies to any larger n
    for syllable_index, (_, onset_s, _) in enumerate(syllables):
        start = bisect_right(onsets, onset_s - _ONSET_TOLERANCE_S)
        stop = bisect_left(onsets, onset_s + _ONSET_TOLERANCE_S)
        best += best[-1:] * (stop + 1 - len(best))
        for index in reversed(range(start, stop)):
            score = best[index].score + 1 - abs(onsets[index] - onset_s) / _ONSET_TOLERANCE_S
            if score > best[index + 1].score:
                best[index + 1] = _Matching(score, syllable_index, index, best[index])
        for index in range(start, len(best) - 1):
            best[index + 1] = max(best[index : index + 2], key=lambda matching: matching.score)

    note_indices: list[int | None] = [None] * len(syllables)
    node = best[-1]
    while node.previous is not None:
        note_indices[node.syllable_index] = node.note_index
        node = node.previous
    return note_indices


def _assign_note_indices(syllables: list[LineSyllable], notes: Sequence[Note]) -> list[int]:
    """Return a note index for every syllable, or an empty list if no syllable matches a note.

    An unmatched syllable shares a neighbor's note: in its word, else its line, else the nearer.
    """
    matches = match_notes([item.syllable for item in syllables], notes)
    pairs = [(index, match) for index, match in enumerate(matches) if match is not None]
    word_indices = list(accumulate((not item.hyphen for item in syllables), initial=0))

    def rank_neighbor(index: int, pair: tuple[int, int]) -> tuple[bool, bool, bool, float]:
        neighbor, note, onset_s = pair[0], notes[pair[1]], syllables[index].syllable.onset_s
        distance_s = max(note.onset_s - onset_s, onset_s - note.offset_s)
        crosses_word = word_indices[neighbor] != word_indices[index]
        crosses_line = syllables[neighbor].line_index != syllables[index].line_index
        return neighbor != index, crosses_word, crosses_line, distance_s

    note_indices = []
    for index in range(len(syllables) if pairs else 0):
        position = bisect_left(pairs, (index, 0))
        neighbors = pairs[max(position - 1, 0) : position + 1]
        note_indices.append(min(neighbors, key=partial(rank_neighbor, index))[1])
    return list(accumulate(note_indices, max))
