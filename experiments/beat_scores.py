"""Random scores with known beats, in 16 styles, for training the beat network."""

from typing import NamedTuple

import numpy as np
from sampled_music import DRUM_CHANNEL

from sepmelody.synth.notes import degree_to_midi

CLIP_S = 24
BASS_CHANNEL, LEAD_CHANNEL = 3, 4
KICK, RIM, SNARE, CLAP, HAT, OPEN_HAT, CRASH, RIDE = 36, 37, 38, 39, 42, 46, 49, 51

# General MIDI programs.
ACOUSTIC, ELECTRIC, DISTORTED = [24, 25, 25, 25, 105, 0], [26, 27, 27, 28, 29, 25], [29, 30, 30]
KEYS, SYNTHS = [0, 0, 1, 2, 4, 5, 7, 16, 17, 18], [4, 5, 11, 45, 48, 50, 61, 62, 81, 88, 89, 90]
LEADS = [0, 22, 26, 27, 29, 30, 40, 48, 52, 53, 54, 56, 61, 65, 66, 71, 73, 80, 81]


class Score(NamedTuple):
    notes: np.ndarray  # rows of start and duration in beats, channel, pitch and velocity
    programs: dict  # by channel
    beats_per_bar: int
    tempo: float


class Style(NamedTuple):
    """A distribution of scores. An item that is listed twice is twice as probable."""

    weight: float
    tempo_range: tuple
    programs: list  # for the chord parts
    chord_patterns: str
    drum_patterns: str
    sixteenth_probability: float = 0.2
    swing_probability: float = 0.05
    bar_lengths: tuple = (4,)  # in beats
    is_compound: bool = False


STYLES = {
    "rock": Style(12, (85, 175), ELECTRIC + DISTORTED + KEYS[:3],
        "strum repeated riff sustained", "backbeat"),
    "slow rock": Style(6, (62, 100), ELECTRIC + KEYS,
        "strum riff arpeggio sustained", "backbeat", 0.6),
    "metal": Style(8, (100, 205), DISTORTED,
        "repeated repeated riff sustained", "backbeat backbeat double_kick", 0.35, 0),
    "pop": Style(8, (80, 135), KEYS + SYNTHS + ACOUSTIC,
        "strum arpeggio sustained", "backbeat four_on_floor", 0.6),
    "disco": Style(7, (104, 138), KEYS + SYNTHS + ELECTRIC,
        "strum riff sustained offbeat", "four_on_floor", 0.7, 0),
    "hip hop": Style(8, (80, 118), SYNTHS + KEYS, "riff riff sustained strum", "backbeat", 0.85, 0),
    "reggae": Style(5, (125, 172), ELECTRIC + KEYS,
        "backbeat", "one_drop one_drop steppers", 0, 0.5),
    "slow reggae": Style(2, (72, 104), ELECTRIC + KEYS,
        "offbeat", "backbeat four_on_floor", 0.8, 0),
    "country": Style(7, (84, 170), ACOUSTIC + ELECTRIC,
        "backbeat strum arpeggio", "backbeat none", 0.1, 0.35),
    "shuffle": Style(6, (72, 165), ELECTRIC + KEYS,
        "repeated strum riff backbeat", "backbeat backbeat none", 0, 1),
    "folk": Style(9, (72, 165), ACOUSTIC, "strum strum arpeggio", "none", 0.3, 0.15),
    "ballad": Style(7, (56, 92), KEYS + ACOUSTIC + [48],
        "arpeggio strum sustained", "backbeat none", 0.5, 0),
    "waltz": Style(7, (80, 175), ACOUSTIC + KEYS,
        "backbeat strum arpeggio", "backbeat none none", 0, 0.25, (3,)),
    "6/8": Style(7, (44, 82), ACOUSTIC + KEYS,
        "strum arpeggio backbeat", "backbeat none", 0.4, 0, (2,), True),
    "12/8": Style(4, (48, 84), ELECTRIC + KEYS,
        "repeated arpeggio riff", "backbeat none", 0.1, 0, (4,), True),
    "jig": Style(2, (88, 128), [*ACOUSTIC, 21],
        "strum arpeggio", "backbeat none", 0, 0, (2, 2, 3), True),
}  # fmt: skip


class ScoreBuilder:
    """Generates parts over one chord progression, on a grid whose steps are sixteenths."""

    def __init__(self, style, tempo, rng):
        self.style, self.rng, self.notes, self.programs = style, rng, [], {}
        self.beats_per_bar = rng.choice(style.bar_lengths)
        self.beat_steps = 6 if style.is_compound else 4
        self.bar_steps = self.beats_per_bar * self.beat_steps
        bar_count = int(CLIP_S * tempo / 60 / self.beats_per_bar) + 6
        self.steps = np.arange(self.bar_steps * bar_count)
        self.bar_indices, self.positions = np.divmod(self.steps, self.bar_steps)
        self.sixteenth_probability = style.sixteenth_probability * min(1, (120 / tempo) ** 3)
        # The metrical levels 0 to 4 are the downbeat, half bar, beat, eighth and sixteenth.
        is_half_bar = (self.positions == 2 * self.beat_steps) & (self.beats_per_bar == 4)
        is_beat, is_eighth = self.steps % self.beat_steps == 0, self.steps % 2 == 0
        self.levels = np.select([self.positions == 0, is_half_bar, is_beat, is_eighth], range(4), 4)
        self.tonic, self.roots = rng.integers(43, 55), self._sample_roots()
        self.is_chord_change = np.diff(self.roots, prepend=-1) != 0

    def _sample_roots(self):
        """Return the scale degree of the chord root at each step."""
        rng = self.rng
        chord_bars = rng.choice([0.5, 1, 2, 8], p=[0.22, 0.53, 0.17, 0.08])
        chord_steps = int(self.bar_steps * max(chord_bars, self.beats_per_bar == 3))
        roots = rng.choice([0, 0, 1, 2, 3, 3, 4, 4, 5, 5, 6], rng.choice([2, 4, 4, 8, 16]))
        if chord_steps < self.bar_steps:
            roots[1::2] = np.where(rng.random(len(roots) // 2) < 0.4, roots[::2], roots[1::2])
        is_anticipated = rng.random(len(roots)) < rng.choice([0, 0, 0, 0.5])
        anticipations = 2 * is_anticipated * (not self.style.is_compound)
        if chord_steps <= self.bar_steps:
            anticipations[::2] *= rng.random() < 0.25
        starts = np.arange(0, len(self.steps), chord_steps)
        starts -= np.resize(anticipations, len(starts))
        return np.resize(roots, len(starts))[np.searchsorted(starts, self.steps, "right") - 1]

    def sample_rhythm(self, *level_probabilities):
        """Return an onset mask with a period of 1, 2 or 4 bars, with some steps resampled."""
        rng, step_count = self.rng, len(self.steps)
        probabilities = np.array(level_probabilities, float)[self.levels]
        probabilities[self.levels == 4] *= rng.random() < self.sixteenth_probability
        periodic = np.resize(rng.random(self.bar_steps * rng.choice([1, 1, 2, 2, 4])), step_count)
        is_resampled = rng.random(step_count) < rng.choice([0, 0.1, 0.3])
        return np.where(is_resampled, rng.random(step_count), periodic) < probabilities

    def add_notes(self, channel, rhythm, get_pitches, velocity=90, legato=1, max_steps=99, strum=0):
        """Add ``get_pitches(step)`` at each onset of ``rhythm``, ``strum`` beats apart."""
        rng, steps, step_count = self.rng, np.flatnonzero(rhythm), len(self.steps)
        accents = rng.uniform(0, 6) * (2 - self.levels)
        accents += np.resize(rng.normal(0, rng.uniform(2, 12), self.bar_steps), step_count)
        is_backbeat = self.positions % (2 * self.beat_steps) == self.beat_steps
        accents += rng.choice([0, 0, 15]) * is_backbeat
        for step, interval in zip(steps, np.diff(steps, append=step_count), strict=True):
            duration = min(interval * legato, max_steps) / self.beat_steps
            for index, pitch in enumerate(get_pitches(step)):
                start = step / self.beat_steps + strum * (index - 1)
                self.notes.append((start, duration, channel, pitch, velocity + accents[step]))

    def get_pitches(self, step, degrees, octave=0):
        """Return the pitches at ``degrees`` above the chord root of ``step``."""
        tonic = self.tonic + 12 * octave
        return [degree_to_midi(tonic, self.roots[step] + degree) for degree in degrees]

    def add_chord_part(self, channel):
        rng, pattern = self.rng, self.rng.choice(self.style.chord_patterns.split())
        if channel and rng.random() < 0.3:
            pattern = rng.choice(["sustained", "riff", "arpeggio"])
        program = self.programs[channel] = rng.choice(self.style.programs)
        voicings = [(0, 4, 7, 9, 11, 14), (7, 9, 11), (2, 6, 8, 11), (0, 7, 9, 11), (4, 7, 9)]
        voicing = (0, 4, 7) if program in DISTORTED else voicings[rng.integers(len(voicings))]
        octave, strum = -(program in DISTORTED), 0.012 * (24 <= program < 28)

        def get_chord(step):
            return self.get_pitches(step, voicing[:: -1 if step % 4 == 2 else 1], octave)

        def get_bass_note(step):
            return self.get_pitches(step, [-3 * (self.positions[step] > 0)])

        def get_arpeggio_note(step):
            return self.get_pitches(step, [degrees[step % len(degrees)]])

        match pattern:
            case "sustained":
                rhythm = self.sample_rhythm(0.6, 0.15, 0.05, 0.05, 0)
                self.add_notes(channel, rhythm | self.is_chord_change, get_chord)
            case "strum":
                density = rng.uniform(0.1, 1)
                rhythm = self.sample_rhythm(0.95, 0.7, 0.85, density, 0.6 * density)
                rhythm |= self.is_chord_change
                self.add_notes(channel, rhythm, get_chord, 80, rng.choice([0.5, 1, 1]), strum=strum)
            case "repeated":
                rhythm = self.sample_rhythm(1, 0.9, 0.9, 0.9, rng.uniform(0.3, 1))
                rhythm |= self.is_chord_change
                self.add_notes(channel, rhythm, get_chord, 90, rng.uniform(0.5, 1))
            case "backbeat" | "offbeat":
                is_offbeat, is_compound = pattern == "offbeat", self.style.is_compound
                rhythm = self.levels == (3 if is_offbeat or is_compound else 2)
                delayed = np.roll(rhythm, 1 if is_offbeat else 2)
                rhythm |= delayed & self.sample_rhythm(0, 0, 0, 0.3, 0.3)
                self.add_notes(channel, rhythm, get_chord, 95, 1, rng.uniform(0.7, 3), strum / 2)
                if not is_offbeat and "one_drop" not in self.style.drum_patterns:
                    self.add_notes(channel, self.levels <= (2 if is_compound else 1), get_bass_note)
            case "arpeggio":
                degrees = rng.choice([2, 4, 7, 9, 11, 14], self.bar_steps // rng.choice([1, 2]))
                degrees[0] = 0
                rhythm = self.sample_rhythm(1, 0.9, 0.95, 0.9, rng.uniform(0.2, 1))
                self.add_notes(channel, rhythm | self.is_chord_change, get_arpeggio_note, 90, 2.5)
            case "riff":
                self.add_riff(channel, (0, 4) if program in DISTORTED else (7,), octave)

    def add_riff(self, channel, voicing, octave):
        rng = self.rng
        period = self.bar_steps * rng.choice([1, 2, 2])
        degrees = rng.choice([0, 0, 0, 2, 3, 4, 4, 6, 7, -1, -3], period)
        degrees[:2] = 0
        rhythm = self.sample_rhythm(0.9, 0.6, 0.55, rng.uniform(0.2, 0.8), rng.uniform(0.1, 0.5))

        def get_chord(step):
            return self.get_pitches(step, np.add(voicing, degrees[step % period]), octave)

        self.add_notes(channel, rhythm, get_chord, 95, rng.uniform(0.6, 1))

    def add_bass_part(self):
        rng, octave = self.rng, -1 - (self.tonic > 49)
        self.programs[BASS_CHANNEL] = rng.choice([32, 33, 33, 34, 35, 36, 38, 39])
        favors_riffs = {"one_drop", "four_on_floor"} & set(self.style.drum_patterns.split())
        if rng.random() < (0.8 if favors_riffs else 0.25):
            self.add_riff(BASS_CHANNEL, (0,), octave)
            return
        profiles = [(1, 1, 0, 0, 0), (1, 0.8, 0.2, 0.3, 0.1), (1, 1, 1, 0.1, 0), (1, 1, 1, 1, 0.2)]
        rhythm = self.is_chord_change | self.sample_rhythm(*profiles[rng.integers(4)])
        degrees = rng.choice([0, 4, -3, 2, 7], self.bar_steps)
        degrees *= rng.random(self.bar_steps) < rng.random()
        degrees[0] = 0

        def get_note(step):
            degree = 0 if self.is_chord_change[step] else degrees[self.positions[step]]
            return self.get_pitches(step, [degree], octave)

        self.add_notes(BASS_CHANNEL, rhythm, get_note, 100, rng.uniform(0.6, 1))

    def add_lead_part(self):
        rng, step_count = self.rng, len(self.steps)
        self.programs[LEAD_CHANNEL] = rng.choice(LEADS)
        probabilities = [0.7, 0.55, 0.5, rng.uniform(0.1, 0.6), 0.3 * self.sixteenth_probability]
        shifted_bar_indices = (self.steps + rng.integers(self.bar_steps)) // self.bar_steps
        is_rest = shifted_bar_indices % rng.integers(2, 5) == 1
        rhythm = (rng.random(step_count) < np.take(probabilities, self.levels)) & ~is_rest
        degrees = np.abs(np.cumsum(rng.integers(-1, 2, step_count)) % 18 - 9)  # a random walk

        def get_note(step):
            return [degree_to_midi(self.tonic + 12, degrees[step])]

        self.add_notes(LEAD_CHANNEL, rhythm, get_note, 90, 0.95, 12)

    def add_drum_part(self, pattern):
        rng, beat_steps, sample_rhythm = self.rng, self.beat_steps, self.sample_rhythm
        self.programs[DRUM_CHANNEL] = rng.choice([0, 0, 8, 16, 24, 25, 32, 40])
        snare = self.positions % (2 * beat_steps) == beat_steps
        if rng.random() < 0.6 and self.beats_per_bar == 3:
            snare |= self.positions == 2 * beat_steps
        density = rng.uniform(0, 0.45)
        kick = sample_rhythm(0.97, 0.75, 0.05, density, 0.5 * density)
        if pattern in ("four_on_floor", "steppers"):
            kick = self.levels <= 2
        if pattern == "double_kick":
            kick = sample_rhythm(1, 1, 1, 1, 1)
            snare = self.levels == 3 if rng.random() < 0.15 else snare
        if pattern in ("one_drop", "steppers"):
            snare = self.levels == 1
            kick = snare if pattern == "one_drop" and rng.random() < 0.6 else kick
        fill_start = self.bar_steps - beat_steps * rng.choice(3)
        is_fill = (self.bar_indices % 4 == 3) & (self.positions >= fill_start)
        is_fill &= (rng.random(len(self.steps)) < 0.6).take(self.bar_indices)
        cymbal = rng.choice([HAT, HAT, HAT, HAT, OPEN_HAT, RIDE, 54, 69, 70])
        eighths = rng.choice([0, 1, 1, 1, 0.6])  # the probability of a cymbal on an eighth
        open_hat_probability = 0.1 + 0.5 * (pattern == "four_on_floor")
        voices = [  # rhythm, drum and velocity
            (kick, KICK - rng.integers(2), 105),
            (snare & ~is_fill, rng.choice([SNARE, SNARE, 40, 40, RIM, CLAP]), rng.uniform(75, 120)),
            (sample_rhythm(0, 0, 0, 0.1, 0.15) & (rng.random() < 0.4), SNARE, rng.uniform(35, 90)),
            (
                sample_rhythm(1, 1, 1, eighths, rng.random()) & ~is_fill,
                cymbal,
                rng.uniform(40, 105),
            ),
            ((self.levels == 3) & (rng.random() < open_hat_probability), OPEN_HAT, 85),
            (np.roll(is_fill, 1) & ~is_fill & (rng.random() < 0.7), CRASH, 95),
            (sample_rhythm(*[0.35] * 5) & (rng.random() < 0.3), rng.integers(54, 78), 75),
        ]
        for rhythm, drum, velocity in voices:
            self.add_notes(DRUM_CHANNEL, rhythm, lambda _, drum=drum: [drum], velocity, max_steps=1)
        rhythm, drums = is_fill & sample_rhythm(0.8, 0.8, 0.9, 0.8, 0.7), [SNARE, SNARE, 43, 45, 48]
        self.add_notes(DRUM_CHANNEL, rhythm, lambda _: [rng.choice(drums)], max_steps=1)


def generate_score(rng, ternary_only=False):
    """Return a random score. ``ternary_only`` restricts it to triple and compound metres."""
    styles = list(STYLES.values())
    if ternary_only:
        styles = [style for style in styles if style.is_compound or 3 in style.bar_lengths]
    weights = np.array([style.weight for style in styles])
    style = styles[rng.choice(len(styles), p=weights / weights.sum())]
    tempo = np.exp(np.interp(rng.beta(1.5, 1.5), (0, 1), np.log(style.tempo_range)))
    builder, drum_pattern = ScoreBuilder(style, tempo, rng), rng.choice(style.drum_patterns.split())
    has_drums = drum_pattern != "none"
    for channel in range(rng.integers(1, 3 + has_drums)):
        builder.add_chord_part(channel)
    if rng.random() < (0.93 if has_drums else 0.35):
        builder.add_bass_part()
    if rng.random() < 0.5:
        builder.add_lead_part()
    if has_drums:
        builder.add_drum_part(drum_pattern)
    notes = np.array(builder.notes)
    spans = notes[:, :2].cumsum(1)
    if rng.random() < style.swing_probability:
        spans = _apply_swing(spans, 1, rng.uniform(0.6, 0.69))
    elif rng.random() < 0.2:
        spans = _apply_swing(spans, 2 / builder.beat_steps, rng.uniform(0.54, 0.67))
    notes[:, :2] = np.diff(spans, prepend=0)
    return Score(notes, builder.programs, builder.beats_per_bar, tempo)


def _apply_swing(positions, period, swing_phase):
    """Warp ``positions`` so that the midpoint of each ``period`` moves to ``swing_phase``."""
    cycles, phases = np.divmod(positions / period, 1)
    return period * (cycles + np.interp(phases, (0, 0.5, 1), (0, swing_phase, 1)))
