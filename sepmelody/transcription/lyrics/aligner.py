"""Streaming lyrics alignment and its warnings. Importing this needs no ``lyrics`` extra."""

import logging
import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import groupby, pairwise

import numpy as np
import torch

from sepmelody.errors import SettingsError
from sepmelody.pipeline import SeparatedChunk
from sepmelody.settings import LYRICS_MODEL
from sepmelody.transcription.lyrics.acoustic import EmissionExtractor, load_ctc_model
from sepmelody.transcription.lyrics.syllables import TextNormalizer
from sepmelody.transcription.lyrics.text import Line, parse_lyrics, read_lyrics
from sepmelody.transcription.lyrics.words import Word, group_lines
from sepmelody.types import Melody, PathName
lazy from sepmelody.transcription.lyrics.alignment import TokenizedLyrics, align_lyrics

log = logging.getLogger(__name__)
_EXTRA_MODULES = ("anyascii", "transformers", "unicode_rbnf")
_MAX_MISMATCH_FRACTION = 0.5  # of the words; above it, one warning replaces those for each line
_MIN_MISSING_TEXT_S = 4.0  # of voiced frames between two words
_CONSONANT_MARGIN_S = 0.3  # before a word's onset, which is that of its first vowel
_MAX_QUOTE_LENGTH = 40


def require_lyrics_extra() -> None:
    if not all(map(find_spec, _EXTRA_MODULES)):
        raise SettingsError('Lyrics require an extra: pip install "sepmelody[lyrics]".')


def create_aligner(
    lyrics: PathName | list[Line] | None,
    device: torch.device,
    model: PathName | None = None,
    language: str | None = None,
    name: str = "lyrics",
) -> Aligner | None:
    """Parse ``lyrics`` and load ``model``, so that their errors precede any audio processing.

    ``lyrics`` is a path, a string with a line break, or parsed lines. Messages identify a file by
    its path, and other lyrics by ``name``.
    """
    if lyrics is None:
        if model is not None or language is not None:
            raise SettingsError("lyrics_model and language require lyrics, but none were passed.")
        return None
    require_lyrics_extra()
    if isinstance(lyrics, str) and "\n" in lyrics:
        lyrics = parse_lyrics(lyrics, name)
    elif not isinstance(lyrics, list):
        lyrics, name = read_lyrics(lyrics), str(lyrics)
    model = os.path.expanduser(LYRICS_MODEL if model is None else model)
    return Aligner(lyrics, name, model, language, device)


class Aligner:
    """Aligns one song's lyrics with its separated vocals. ``name`` prefixes its warnings."""

    def __init__(
        self, lines: list[Line], name: str, model: str, language: str | None, device: torch.device
    ) -> None:
        ctc_model = load_ctc_model(model)
        if language is None and "".join(ctc_model.alphabet).isascii():
            language = "en"
        normalizer = TextNormalizer(ctc_model.alphabet, language)
        syllables = [list(map(normalizer.tokenize_word, line.words)) for line in lines]
        self._name = name
        self._lyrics = TokenizedLyrics(lines, syllables)
        self._extractor = EmissionExtractor(ctc_model, self._lyrics.letters, device)

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        self._extractor.add_chunk(chunk)

    def align_words(self, melody: Melody) -> list[Word]:
        """Return the aligned words and log mismatches. Call once, after the last chunk."""
        words = align_lyrics(self._lyrics, self._extractor.finalize_emissions(), melody)
        for message in describe_mismatches(self._lyrics.lines, words, melody):
            log.warning("%s: %s", self._name, message)
        return words


def describe_mismatches(lines: Sequence[Line], words: list[Word], melody: Melody) -> Iterator[str]:
    """Yield a message for each run of mismatched lines and each sung interval without text."""
    mismatch_count = sum(not word.fits for word in words)
    if mismatch_count > _MAX_MISMATCH_FRACTION * len(words):
        yield (
            f"{mismatch_count} of {len(words)} words do not match the audio. "
            "Check that the lyrics belong to this song and that the model supports their language."
        )
        return
    aligned = {line[0].line: line for line in group_lines(words)}

    def diagnose_line(index: int) -> str:
        if index not in aligned:
            is_title = lines[index].optional and index < min(aligned, default=0)
            return "not sung, so treated as a title" if is_title else ""
        if aligned[index][0].fits:
            return ""
        is_sung = any(word.syllables for word in aligned[index])
        return "the vocals match this text poorly" if is_sung else "not found in the audio"

    for cause, group in groupby(range(len(lines)), diagnose_line):
        if cause:
            indices = list(group)
            start, end = lines[indices[0]].line_number, lines[indices[-1]].line_number
            text = " ".join(lines[indices[0]].words)
            is_truncated = start != end or len(text) > _MAX_QUOTE_LENGTH
            quote = text[:_MAX_QUOTE_LENGTH] + "..." * is_truncated
            location = f"line {start}" if start == end else f"lines {start} to {end}"
            first_line = aligned.get(indices[0])
            time = f", at {_format_time(first_line[0].onset_s)}" if first_line else ""
            yield f'{location} ("{quote}"){time}: {cause}.'

    intervals = [(word.onset_s, word.offset_s) for word in words if word.syllables]
    voiced_s = melody.times[melody.voiced]
    hop_s = melody.times[-1] / len(melody.times)
    for (_, start_s), (end_s, _) in pairwise([(0, 0), *intervals, (np.inf, np.inf)]):
        gap = voiced_s[slice(*voiced_s.searchsorted([start_s, end_s - _CONSONANT_MARGIN_S]))]
        if len(gap) * hop_s >= _MIN_MISSING_TEXT_S:
            yield f"the singing from {_format_time(gap[0])} to {_format_time(gap[-1])} has no text."


def _format_time(seconds: float) -> str:
    return f"{int(seconds // 60)}:{int(seconds % 60):02}"
