"""Text normalization and rule-based syllabification.

Hyphenation patterns are unsuitable: they target line breaks, and leave "over" and "away" unsplit.
"""

import re
import unicodedata
from collections.abc import Container
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

lazy from anyascii import anyascii
lazy from unicode_rbnf import FormatPurpose, RbnfEngine

from sepmelody.errors import SettingsError

_NUMBER = r"\d{1,3}(?:,\d{3}){1,3}(?!\d)|\d{1,12}"
# A number, or the text up to a dash, slash or ellipsis, with any adjacent punctuation.
_SUBWORD = re.compile(
    rf"(?P<prefix>\W*)(?:(?P<number>{_NUMBER})(?P<ordinal>(?i:st|nd|rd|th)\b)?"
    r"(?P<suffix>(?:\W?s\b)?\W*)|[^-\u2010-\u2015/\u2026.,\d]+\W*)"
)
_NUCLEUS = re.compile(r"(?:[aeio]|(?<!q)u|(?<=[b-z])(?<![eiou])y|y(?![aeiou]))+")
_ONSET = re.compile(r"(?:[bcfgp][lr]|[dt]r|[cpstw]h|thr|qu|str|tw|(?<=.)s[kpt]|[a-z])$")

# The remaining tables and patterns apply to English only.
_LETTER_NAMES = "bee see dee ef gee aitch jay kay el em en pee cue ar es tee vee doubleyou ex zee"
_CONSONANT_NAMES = dict(zip("BCDFGHJKLMNPQRSTVWXZ", _LETTER_NAMES.split(), strict=True))
_INITIALISM = re.compile(r"(\W*)(?!H?M{2,}|HM|SH+\b|MRS?\b)([B-DF-HJ-NP-TV-XZ]{1,5})(\W*)")
_ABBREVIATIONS = {
    "&": [("&", "and")],
    "ok": [("O", "o"), ("K", "kay")],
    "mr": [("Mis", "mis"), ("ter", "ter")],
    "mrs": [("Mis", "mis"), ("sus", "sus")],
    "dr": [("Doc", "doc"), ("tor", "tor")],
}
_COMPOUND = re.compile(
    r"(.{3,}e|any|every|.+ty|with)(?=(?:ly|ful|fully|less|ment|ness|thing|time|one|where|body|day"
    r"|how|what|way|fore|work|town|side|light|more|teen|ty|out|break|sick)(?:'?s)?$)(?<![^i]ee)"
)
_SILENT_E = re.compile(
    r"""(?x)
    (?<![^aeiouylrw]l)(?<![bcdfgpt]r)
    (?: e(?=(?:'(?:d|ll|re|ve)|n't)?$)(?<![^r]e(?=n)) | (?<![cgsxz])(?<![cs]h)e(?='?s$)
        | (?<![dt])e(?=d$) )
    | (?<=[a-z]g)ue(?=s?$)(?<!^argue) | (?<=^ev)e(?=ry|ning) | (?<=[aeiou]y)e(?=[sd]?$)
    """
)
_HIATUS = re.compile(
    r"(?<=[aeiouy])(?=in[g']s?$)|(?<=[^cgstx]i)(?=[aou])(?<!lli)|(?<=[^gq]u)(?=a)"
    r"|(?<=i)(?=e(?:t|rs?$|st$|nc))|(?<=^ide)(?=a)|(?<=cre)(?=at[eio])|(?<=^po)(?=e)"
)
_SYLLABIC_CONSONANT = re.compile(r"(?<=[dstvz])n(?='t$)|(?<=th)m(?=s?$)|(?<=is)m$")
_SUFFIX = re.compile(r"(?:in[g']s?|n't|(?<=[dt])ed|(?<=[^aeiouyl])(?<!ck)le[sd]?)$")
_CLOSED_SYLLABLE = re.compile(  # a short vowel keeps the following consonant as its coda
    r"(?:ck|x|gh|ow(?=e)|[ae]v|[lgr]iv|[lc]ov|[aeo]th|an(?=y)|ver(?=y)|on(?=ey)|bod|ead|wom)"
    r"(?=[aeiouy])"
)
_IRREGULAR_WORDS = {
    word.replace("-", ""): word.split("-")
    for word in "may-be na-ked wick-ed rec-i-pe busi-ness e-ven e-vil na-ive ca-fe aisle".split()
}

type _SpokenForm = list[tuple[str, str]]  # (printed text, spoken text) for each syllable


class SyllableTokens(NamedTuple):
    """A syllable's printed text, and its spoken form in the CTC model's alphabet."""

    text: str
    letters: str


class TextNormalizer:
    """Converts words to syllables in ``alphabet``. Numbers are expanded if ``language`` is set."""

    def __init__(self, alphabet: Container[str], language: str | None) -> None:
        self._alphabet, self._english = alphabet, language == "en"
        try:
            self._number_formatter = RbnfEngine.for_language(language) if language else None
        except ValueError as error:
            message = f"Unknown language {language!r}. Use a code such as en, de or es."
            raise SettingsError(message) from error

    def tokenize_word(self, word: str) -> list[SyllableTokens]:
        """Return the syllables of ``word``, or an empty list if it is only punctuation."""
        match = re.fullmatch(r"(\W*?)(&|[a-zA-Z]{2,3})(\W*)", word)
        if self._english and match and (expansion := _ABBREVIATIONS.get(match[2].lower())):
            syllables = _add_punctuation(expansion, match[1], match[3].lstrip("."))
        elif any(map(str.isalnum, word)):
            subwords = map(self._verbalize_subword, _SUBWORD.finditer(word))
            syllables = list(chain.from_iterable(subwords))
        else:
            syllables = []
        return [SyllableTokens(text, self._map_letters(spoken)) for text, spoken in syllables]

    def _verbalize_subword(self, subword: re.Match[str]) -> _SpokenForm:
        prefix, digits, ordinal, suffix = subword.groups()
        if digits and self._number_formatter:
            purpose = FormatPurpose.CARDINAL
            if self._english and ordinal:
                purpose = FormatPurpose.ORDINAL
            elif self._english and len(digits) == 4:
                purpose = FormatPurpose.YEAR
            number = self._number_formatter.format_number(int(digits.replace(",", "")), purpose)
            words = re.findall(r"\w+", number.text.replace("\xad", ""))
            texts = [text for word in words for text in split_syllables(word, self._english)]
            return _add_punctuation([(text, text) for text in texts], prefix, suffix)
        if self._english and (match := _INITIALISM.fullmatch(subword[0])):
            pairs = [(letter, _CONSONANT_NAMES[letter]) for letter in match[2]]
            return _add_punctuation(pairs, match[1], match[3])
        return [(text, text) for text in split_syllables(subword[0], self._english)]

    def _map_letters(self, text: str) -> str:
        """Keep the characters that are in the alphabet, and transliterate the others."""
        chars = (char for char in text.lower() if char.isalnum() or anyascii(char) in ("'", "`"))
        text = "".join(char if char in self._alphabet else anyascii(char).lower() for char in chars)
        return "".join(char for char in text if char in self._alphabet and char != " ").strip("'")


def _add_punctuation(syllables: _SpokenForm, prefix: str, suffix: str) -> _SpokenForm:
    return [
        (prefix * (index == 0) + text + suffix * (index == len(syllables) - 1), spoken)
        for index, (text, spoken) in enumerate(syllables)
    ]


def split_syllables(word: str, english: bool) -> list[str]:
    """Split ``word`` at each vowel group, with rules for silent letters if ``english``.

    >>> split_syllables("Something's", english=True), split_syllables("amore", english=False)
    (['Some', "thing's"], ['a', 'mo', 're'])
    """
    folded = _fold_to_ascii(word)
    match = re.search(r"[a-z](?:.*[a-z])?(?:(?<=in)')?", folded)
    start, end = match.span() if match else (0, 0)
    find_boundaries = _find_english_boundaries if english and _is_latin(word) else _find_boundaries
    boundaries = [start + index for index in find_boundaries(folded[start:end], word[start:end])]
    return [word[first:last] for first, last in pairwise([0, *boundaries, len(word)])]


def find_nucleus(letters: str) -> int:
    """Return the index of a syllable's first vowel, or 0 if it has none."""
    match = _NUCLEUS.search(_fold_to_ascii(letters))
    return match.start() if match else 0


def _fold_to_ascii(text: str) -> str:
    """Map each character to one lowercase ASCII character: its vowel, if it contains one."""

    def fold_character(char: str) -> str:
        latin = anyascii(char).lower()
        if not char.isalpha():
            return "'" if latin in ("'", "`") else "."
        return next((letter for letter in latin if letter in "aeiou"), latin[:1] or "h")

    return "".join(map(fold_character, text))


def _is_latin(text: str) -> bool:
    return all("LATIN" in unicodedata.name(char, "") for char in text if char.isalpha())


def _find_boundaries(folded: str, word: str) -> list[int]:
    nuclei = [match.span() for match in _NUCLEUS.finditer(folded)]
    if not _is_latin(word):  # other scripts have one vowel or one character per syllable
        nuclei = [(i, i + 1) for span in nuclei for i in range(*span) if word[i] not in "йЙ"]
    return [_split_cluster(folded, start, end) for (_, start), (end, _) in pairwise(nuclei)]


def _split_cluster(folded: str, start: int, end: int) -> int:
    """Return the boundary in the consonants ``folded[start:end]``, by maximal onset."""
    onset = _ONSET.search(folded[start:end])
    return start + onset.start() if onset else end


def _find_english_boundaries(folded: str, word: str) -> list[int]:
    if folded in _IRREGULAR_WORDS:
        return list(accumulate(map(len, _IRREGULAR_WORDS[folded][:-1])))
    if compound := _COMPOUND.match(folded):
        split = compound.end()
        head = _find_english_boundaries(folded[:split], word[:split])
        tail = _find_english_boundaries(folded[split:], word[split:])
        return [*head, split, *(split + index for index in tail)]
    # A boundary from a suffix or closed-syllable rule takes precedence over maximal onset.
    fixed = [match.end() for match in _CLOSED_SYLLABLE.finditer(folded)]
    if suffix := _SUFFIX.search(folded):
        takes_consonant = suffix[0][0] == "l" or re.search(r"([^ls])\1$", folded[: suffix.start()])
        fixed.insert(0, suffix.start() - bool(takes_consonant))
    return [
        next((i for i in fixed if start <= i <= end), _split_cluster(folded, start, end))
        for (_, start), (end, _) in pairwise(_find_english_nuclei(folded, word))
    ]


def _find_english_nuclei(folded: str, word: str) -> list[tuple[int, int]]:
    hiatuses = [match.start() for match in _HIATUS.finditer(folded)]
    silent = {m.start() for m in _SILENT_E.finditer(folded) if word[m.start()].isascii()}
    nuclei: list[tuple[int, int]] = []
    for start, end in (match.span() for match in _NUCLEUS.finditer(folded)):
        if not (nuclei and start in silent):
            nuclei += pairwise([start, *(i for i in hiatuses if start < i < end), end])
    return sorted(nuclei + [match.span() for match in _SYLLABIC_CONSONANT.finditer(folded)])
