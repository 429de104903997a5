"""CTC forced alignment that tolerates errors in the lyrics.

The text is compiled into the usual left-to-right chain of letter and blank states. In addition, a
blank state can absorb singing that is missing from the text, and a line can be skipped, at a cost.
"""

import math
from collections.abc import Sequence
from itertools import count, groupby, pairwise
from typing import NamedTuple

import numpy as np

from sepmelody.runtime.jit import jit_compile
from sepmelody.transcription.lyrics.acoustic import FRAME_RATE, INACTIVE_LOG_PROB, Emissions
from sepmelody.transcription.lyrics.syllables import SyllableTokens, find_nucleus
from sepmelody.transcription.lyrics.text import Line
from sepmelody.transcription.lyrics.words import Syllable, Word
from sepmelody.types import Array, Melody

# Costs are in nats.
_MAX_SUBSTITUTION_COST = 8.0  # per letter, during vocal activity
_DELETION_COST = 4.0  # per letter of a skipped line
_OPTIONAL_DELETION_COST = 3.9  # a title or expanded repeat is skipped before an explicit line
_INSERTION_COST = 2.0  # per frame of a letter that is not in the text, between lines
_IN_LINE_INSERTION_COST = 4.0
_IN_WORD_UNVOICED_COST = 0.3  # per frame
_IN_LINE_UNVOICED_COST = 0.2
_MAX_MEAN_LETTER_COST = 3.0  # above this, a line's words have fits=False

# A CTC model emits a vowel late, more so if it is sustained, but a consonant on time.
_VOWEL_LATENCY_S = 0.05
_CONSONANT_DURATION_S = 0.07
_MAX_UNVOICED_GAP_S = 0.15  # within a syllable

_WILDCARD, _IN_WORD, _IN_LINE, _BETWEEN_LINES = range(-4, 0)  # last columns of the score matrix
_SKIP_LINE = 3  # a backpointer value; 0, 1 and 2 are steps along the chain


class TokenizedLyrics(NamedTuple):
    """Lines, and their syllables indexed by line, word and syllable."""

    lines: Sequence[Line]
    syllables: Sequence[Sequence[Sequence[SyllableTokens]]]

    @property
    def letters(self) -> str:
        """The distinct letters, in the column order of ``Emissions.letters``."""
        syllables = (syllable for line in self.syllables for word in line for syllable in word)
        return "".join(sorted({letter for syllable in syllables for letter in syllable.letters}))


class State(NamedTuple):
    """A state of the chain, entered from itself or its predecessor unless stated otherwise."""

    column: int  # of the score matrix
    can_skip_blank: bool = False  # also entered from two states back
    skip_source: int = -1  # also entered from this state, without consuming a frame; -1 for none
    skip_cost: float = 0.0
    syllable_index: int = -1  # within the whole text; -1 for a blank
    is_nucleus: bool = False  # the first letter of the syllable's vowel


class _AlignedSyllable(NamedTuple):
    onset_frame: float
    stop_frame: int
    cost: float
    letter_count: int


def align_lyrics(lyrics: TokenizedLyrics, emissions: Emissions, melody: Melody) -> list[Word]:
    """Return every word in order, except those of unsung optional lines and annotations."""
    voiced = melody.at(np.arange(len(emissions.blank)) / FRAME_RATE) > 0
    scores = _compute_scores(emissions, voiced)
    states = _build_states(lyrics)
    aligned = _segment_path(find_best_path(scores, states), states, scores)
    intervals = _compute_intervals(aligned, voiced)

    words: list[Word] = []
    counter, max_line_number, heading = count(), 0, ""
    for line_index, (line, line_tokens) in enumerate(zip(*lyrics, strict=True)):
        line_syllables = [{next(counter): item.text for item in word} for word in line_tokens]
        matches = [aligned[index] for word in line_syllables for index in word if index in aligned]
        # An optional line that first occurs after the first word is not a title, so it is kept.
        if line.optional and not matches and (not words or line.line_number <= max_line_number):
            continue
        max_cost = _MAX_MEAN_LETTER_COST * sum(match.letter_count for match in matches)
        fits = sum(match.cost for match in matches) < max_cost or not any(line_syllables)
        heading = line.heading or heading
        if line.fallback_heading is not None and not fits:  # an annotation
            heading = heading or line.fallback_heading
            continue
        max_line_number = max(max_line_number, line.line_number)
        for text, word in zip(line.words, line_syllables, strict=True):
            syllables = tuple(Syllable(word[index], *intervals[index]) for index in word if matches)
            onset_s = offset_s = words[-1].offset_s if words else 0.0
            if syllables:
                onset_s, offset_s = syllables[0].onset_s, syllables[-1].offset_s
            words.append(Word(onset_s, offset_s, text, syllables, line_index, heading, fits))
            heading = ""
    return words


def _compute_scores(emissions: Emissions, voiced: Array) -> Array:
    """Return (frames, letters + 4) log-probabilities, relative to each frame's best token."""
    letters, blank, space, best_letter = emissions
    gap = np.maximum(blank, space)
    best = np.maximum(gap, best_letter)
    is_active = best_letter > INACTIVE_LOG_PROB
    floor = np.where(is_active, best - _MAX_SUBSTITUTION_COST, INACTIVE_LOG_PROB)
    columns = [
        np.maximum(letters, floor[:, None]),
        np.maximum(best_letter, floor) - _INSERTION_COST,
        np.maximum(blank, best - _IN_LINE_INSERTION_COST) - _IN_WORD_UNVOICED_COST * ~voiced,
        np.maximum(gap, best - _IN_LINE_INSERTION_COST) - _IN_LINE_UNVOICED_COST * ~voiced,
        np.maximum(gap, best - _INSERTION_COST),
    ]
    return (np.column_stack(columns) - best[:, None]).astype(np.float32)


def _build_states(lyrics: TokenizedLyrics) -> list[State]:
    columns = {letter: column for column, letter in enumerate(lyrics.letters)}
    states, counter = [State(_BETWEEN_LINES)], count()
    line_numbers: set[int] = set()
    for line, line_tokens in zip(*lyrics, strict=True):
        line_start = len(states) - 1
        for word in filter(None, line_tokens):
            for (_, letters), index in zip(word, counter, strict=False):
                nucleus = find_nucleus(letters)
                for position, column in enumerate([columns[c] for c in letters] or [_WILDCARD]):
                    # CTC requires a blank only between identical letters.
                    can_skip = len(states) > line_start + 1 and states[-2].column != column
                    state = State(column, can_skip, -1, 0.0, index, position == nucleus)
                    states += [state, State(_IN_WORD)]
            states[-1] = State(_IN_LINE)
        if letter_count := (len(states) - line_start) // 2:
            is_repeat = line.line_number in line_numbers
            is_optional = is_repeat or line.optional or line.fallback_heading is not None
            cost = letter_count * (_OPTIONAL_DELETION_COST if is_optional else _DELETION_COST)
            states[-1] = State(_BETWEEN_LINES, skip_source=line_start, skip_cost=cost)
        line_numbers.add(line.line_number)
    return states


def find_best_path(scores: Array, states: Sequence[State]) -> Array:
    """Return the Viterbi path, shape (frames,), from the first state to the last.

    ``scores`` has shape (frames, columns). Backpointers are recomputed block by block from
    checkpoints, so memory is O(states * sqrt(frames)).
    """
    chain = tuple(map(np.array, list(zip(*states, strict=True))[:4]))
    block_length = max(math.isqrt(8 * len(scores)), 1)
    backpointers = np.empty((block_length, len(states)), np.int8)
    totals = np.full(len(states), -1e30)
    totals[0] = 0
    checkpoints = []
    for start in range(0, len(scores), block_length):
        checkpoints.append((start, totals))
        totals = _run_forward(totals, scores[start : start + block_length], chain, backpointers)

    path, state = np.empty(len(scores), int), len(states) - 1
    for start, totals in reversed(checkpoints):
        block = scores[start : start + block_length]
        _run_forward(totals, block, chain, backpointers)
        for frame in reversed(range(len(block))):
            while (step := int(backpointers[frame, state])) == _SKIP_LINE:
                state = states[state].skip_source
            path[start + frame] = state
            state -= step
    return path


@jit_compile
def _run_forward(totals: Array, scores: Array, chain: Sequence[Array], steps: Array) -> Array:
    """Return each state's best total after ``scores``, and write backpointers into ``steps``."""
    columns, can_skip_blank, skip_sources, skip_costs = chain
    for frame in range(len(scores)):
        previous, totals = totals, np.empty_like(totals)
        for state in range(len(totals)):
            best, step = previous[state], 0
            if state > 0 and previous[state - 1] > best:
                best, step = previous[state - 1], 1
            if can_skip_blank[state] and previous[state - 2] > best:
                best, step = previous[state - 2], 2
            best += scores[frame, columns[state]]
            if skip_sources[state] >= 0 and totals[skip_sources[state]] - skip_costs[state] > best:
                best, step = totals[skip_sources[state]] - skip_costs[state], _SKIP_LINE
            totals[state], steps[frame, state] = best, step
    return totals


def _segment_path(path: Array, states: list[State], scores: Array) -> dict[int, _AlignedSyllable]:
    """Return the syllables that ``path`` visits, by syllable index."""
    boundaries = [0, *(np.flatnonzero(np.diff(path)) + 1).tolist(), len(path)]
    runs = [(states[path[start]], start, stop) for start, stop in pairwise(boundaries)]
    letter_runs = [run for run in runs if run[0].syllable_index >= 0]
    aligned, previous_stop = {}, 0
    for index, group in groupby(letter_runs, lambda run: run[0].syllable_index):
        letters, starts, stops = zip(*group, strict=True)
        nucleus = [letter.is_nucleus for letter in letters].index(True)
        onset = starts[nucleus] - _VOWEL_LATENCY_S * FRAME_RATE
        if nucleus:
            onset = min(onset, starts[nucleus - 1] + _CONSONANT_DURATION_S * FRAME_RATE)
        spans = zip(letters, starts, stops, strict=True)
        cost = -sum(float(scores[start:stop, state.column].max()) for state, start, stop in spans)
        onset = max(onset, previous_stop - 0.5, 0)
        aligned[index] = _AlignedSyllable(onset, stops[-1], cost, len(letters))
        previous_stop = stops[-1]
    return aligned


def _compute_intervals(
    aligned: dict[int, _AlignedSyllable], voiced: Array
) -> dict[int, tuple[float, float]]:
    """Return (onset_s, offset_s) by syllable index. Each extends to the end of voicing."""
    max_gap = round(_MAX_UNVOICED_GAP_S * FRAME_RATE)
    limits = [*(syllable.onset_frame for syllable in aligned.values()), len(voiced)][1:]
    intervals = {}
    for (index, (onset, stop, _, _)), limit in zip(aligned.items(), limits, strict=True):
        while stop < limit and voiced[stop : stop + max_gap].any():
            stop += 1
        intervals[index] = round(onset / FRAME_RATE, 3), round(min(stop, limit) / FRAME_RATE, 3)
    return intervals
