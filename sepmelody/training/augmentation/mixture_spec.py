"""The distribution of training mixtures: their sources, effects and levels.

Lead instruments receive the same effects as vocals, so that no effect predicts the target.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from sepmelody.dsp.sequences import smooth_curve
from sepmelody.synth.oscillator import db_to_amplitude, generate_vibrato
from sepmelody.training.augmentation.transforms import AugmentedSource, sample_excerpt
from sepmelody.training.recordings import (
    EQ_FREQUENCIES_HZ,
    SAMPLE_RATE,
    IndexedRecording,
    SourceSampler,
    SourceType,
)
from sepmelody.types import Array

type TypeWeights = Mapping[SourceType, float]

REVERB_COUNT, DELAY_COUNT = 64, 32
_VOCAL_WEIGHTS = {
    SourceType.VOCALS: 0.7,
    SourceType.HARMONIZED_LEAD: 0.13,
    SourceType.RESYNTHESIZED_VOCALS: 0.09,
    SourceType.SYNTHETIC_VOCALS: 0.08,
}
_CHOIR_WEIGHTS = {SourceType.RESYNTHESIZED_VOCALS: 0.6, SourceType.HARMONIZED_LEAD: 0.8}
# Synthetic instruments resemble the synthetic vocals, whose recall falls if they are frequent.
_INSTRUMENT_WEIGHTS = {SourceType.INSTRUMENT: 0.98, SourceType.SYNTHETIC_INSTRUMENT: 0.02}
_ACCOMPANIMENT_WEIGHTS = {
    SourceType.STEM: 0.52,
    SourceType.INSTRUMENTAL: 0.45,
    SourceType.SYNTHETIC_ACCOMPANIMENT: 0.02,
}
_CHOIR_INTERVALS = ((3, 7), (4, 7), (-5, 3), (-5, 4), (-3, 5), (-4, 5), (4,), (3,), (-5,))


class Bus(NamedTuple):
    """Sources that share a reverb and a feedback delay."""

    sources: Sequence[AugmentedSource] = ()
    reverb_index: int = 0
    reverb_gain: float = 0.0
    delay_index: int = 0
    delay_gain: float = 0.0


class MixtureSpec(NamedTuple):
    """The parameters of one training mixture."""

    vocals: Bus
    lead_instruments: Bus
    accompaniment: Bus
    f0_hz: Array  # (frames,) of the lead vocal: 0 if unvoiced, NaN if unknown
    accompaniment_db: float  # lead instruments included, relative to the lead vocal
    noise_db: float
    cutoff_hz: float
    is_mono: bool


@dataclass(frozen=True)
class MixtureSpecSampler:
    """Samples mixtures of ``frame_count`` frames from ``sources``."""

    sources: SourceSampler
    frame_count: int
    rng: Generator

    def sample_spec(self) -> MixtureSpec:
        rng = self.rng
        is_studio = rng.random() < 0.78  # a studio production rather than a raw recording
        lead = self._sample_soloist(_VOCAL_WEIGHTS)
        assert lead is not None
        # Sources in one key have overlapping partials, which are the hardest to separate.
        key_reference = lead if rng.random() < 0.6 else None
        accompaniment = self._sample_accompaniment(lead, key_reference)
        vocals = self._sample_lead_bus(_VOCAL_WEIGHTS, lead, is_studio)
        is_instrumental, instruments = rng.random() < 0.1, Bus()
        has_instrument = rng.random() < (0.6 if is_instrumental else 0.27)
        if has_instrument and (soloist := self._sample_soloist(_INSTRUMENT_WEIGHTS)):
            soloist = soloist.match_chroma(key_reference) if key_reference else soloist
            has_effects = is_studio and rng.random() < 0.7
            bus = self._sample_lead_bus(_INSTRUMENT_WEIGHTS, soloist, has_effects)
            gain_db = rng.uniform(-5, 12) if is_instrumental else rng.uniform(-12, 3)
            instruments = bus._replace(sources=[s.apply_gain(gain_db) for s in bus.sources])
        # With a common bandwidth, the bandwidth of a source does not predict the target.
        cutoff_hz = min(source.bandwidth_hz for source in (lead, *accompaniment.sources))
        if rng.random() < 0.1:
            cutoff_hz = SAMPLE_RATE
        if rng.random() < 0.12:
            candidates_hz = [rng.uniform(3500, 8000), 11_000, rng.uniform(8000, 16_000)]
            cutoff_hz = min(cutoff_hz, rng.choice(candidates_hz))
        is_a_cappella = rng.random() < (0.11 if len(vocals.sources) > 1 else 0.05)
        accompaniment_db = rng.uniform(-45, -12) if is_a_cappella else rng.normal(1.5, 4)
        noise_db, is_mono = rng.uniform(-95, -35), rng.random() < (0.15 if is_studio else 0.75)
        f0_hz = np.zeros(self.frame_count) if is_instrumental else _label_lead(vocals.sources)[:-1]
        buses = [Bus() if is_instrumental else vocals, instruments, accompaniment]
        if rng.random() < 0.05:  # the passband of a telephone or a small loudspeaker
            low_hz, order = rng.uniform(150, 500), -int(rng.integers(2, 9))
            for index, bus in enumerate(buses):
                filtered = [source.apply_filter(low_hz, order) for source in bus.sources]
                buses[index] = bus._replace(sources=filtered)
            if rng.random() < 0.7:
                cutoff_hz = min(cutoff_hz, rng.uniform(3200, 5000))
        return MixtureSpec._make([*buses, f0_hz, accompaniment_db, noise_db, cutoff_hz, is_mono])

    def _sample_soloist(self, weights: TypeWeights) -> AugmentedSource | None:
        rng = self.rng
        if (entry := self.sources.sample_entry(weights, rng)) is None:
            return None
        is_typical = rng.random() < 0.96
        semitones = np.clip(rng.normal(-0.7, 2.6), -7, 7) if is_typical else rng.uniform(5, 12)
        return sample_excerpt(entry, self.frame_count, semitones, rng)

    def _sample_lead_bus(self, weights: TypeWeights, lead: AugmentedSource, is_studio: bool) -> Bus:
        """Apply effects to ``lead``, and add backing parts, reverb and delay."""
        rng = self.rng
        if (draw := rng.random()) < 0.16:
            max_depth = 1.7 if weights is _VOCAL_WEIGHTS else 0.25  # in semitones
            depth = max_depth * rng.uniform(0.1, 1)
            lead = lead.bend_pitch(generate_vibrato(self.frame_count + 1, depth, rng))
        elif draw < 0.3:
            lead = lead.add_portamento(rng)
        lead = lead.normalize_level()
        if rng.random() < (0.6 if is_studio else 0.1):
            lead = lead.compress_dynamics(rng.uniform(0.3, 0.85))
        if (draw := rng.random()) < 0.11:
            lead = lead.add_growl(rng) if draw < 0.04 else lead.add_roughness(rng)
        if rng.random() < 0.14:
            lead = lead.apply_random_gate(rng)
        sources = [_simulate_microphone(lead, is_studio, rng).apply_pan(_sample_lead_pan(rng))]
        pan = rng.choice([-1, 1]) * rng.uniform(0, 1) * (rng.random() < 0.8)
        for part in self._sample_backing_parts(weights, lead, is_studio):
            pan = -pan
            sources.append(_simulate_microphone(part, is_studio, rng).apply_pan(pan))
        if is_studio and rng.random() < 0.15:  # stereo widening, with a double on each side
            attenuated = sources[0].apply_gain(rng.uniform(-16, -4))
            sources += [attenuated.create_double(rng).apply_pan(pan) for pan in (-1, 1)]
        reverb = _sample_send_gain(-22, -1, 0.8 if is_studio else 0.25, rng)
        if rng.random() < 0.04:
            sources = _sample_unison(sources[0], rng)
            reverb = float(db_to_amplitude(rng.uniform(-16, 3)))
        delay = db_to_amplitude(rng.uniform(-22, -6)) * (is_studio and rng.random() < 0.35)
        reverb_index = int(rng.integers(REVERB_COUNT))
        return Bus(sources, reverb_index, reverb, int(rng.integers(DELAY_COUNT)), float(delay))

    def _sample_backing_parts(
        self, weights: TypeWeights, lead: AugmentedSource, is_studio: bool
    ) -> Iterator[AugmentedSource]:
        """Yield harmony parts, a choir, the other leads of a duet or group, or quieter parts."""
        rng = self.rng
        if lead.entry.recording.source_type is SourceType.HARMONIZED_LEAD and rng.random() < 0.8:
            yield from self._sample_harmony_parts(lead)
            return
        if is_studio and rng.random() < 0.15:
            # The low-pass filter approximates a closed vowel, such as "ooh".
            cutoff_hz = rng.uniform(500, 1500) if rng.random() < 0.35 else SAMPLE_RATE
            for voice in self._sample_choir(weights, lead):
                yield voice.apply_filter(cutoff_hz, 2)
            return
        if rng.random() < 0.12:  # a duet or a group
            part_count = int(rng.choice([1, 2, 2, 3]))
            max_attenuation_db, independent_probability, double_probability = 4, 0.45, 0.0
        else:
            part_count = rng.choice(4, p=[0.52, 0.24, 0.18, 0.06]) if is_studio else 0
            max_attenuation_db, independent_probability, double_probability = 15, 0.3, 0.45
        for _ in range(part_count):
            if rng.random() < independent_probability and (part := self._sample_soloist(weights)):
                part = (part.match_chroma(lead) if rng.random() < 0.6 else part).normalize_level()
            else:
                is_double = rng.random() < double_probability
                part = lead.create_double(rng) if is_double else lead.create_harmony(rng)
            yield part.apply_gain(-rng.uniform(0.5, max_attenuation_db))

    def _sample_harmony_parts(self, lead: AugmentedSource) -> Iterator[AugmentedSource]:
        """Yield the precomputed parts of a harmonized ``lead``, single- or double-tracked."""
        rng, entries = self.rng, self.sources.harmonies_by_song[lead.entry.recording.song]
        gain_db, take_count = rng.uniform(-10, 0), rng.choice([1, 2])
        for entry in entries[: rng.choice([1, 2, 2])]:
            part = replace(lead, entry=entry)
            part = part.apply_gain(gain_db + rng.normal(0, 1.5) - 2 * take_count + 2)
            part = part.apply_random_gate(rng) if rng.random() < 0.2 else part
            yield from (part.create_double(rng) for _ in range(take_count))

    def _sample_choir(
        self, weights: TypeWeights, lead: AugmentedSource
    ) -> Iterator[AugmentedSource]:
        """Yield parallel chords on the most sustained of three random excerpts."""
        rng = self.rng
        weights = _VOCAL_WEIGHTS | _CHOIR_WEIGHTS if weights is _VOCAL_WEIGHTS else weights
        candidates = [source for _ in range(3) if (source := self._sample_soloist(weights))]
        root = max(candidates, key=lambda s: np.sum(np.abs(np.diff(s.f0_hz)) < s.f0_hz[1:] / 200))
        root, gain_db = root.match_chroma(lead), rng.uniform(-14, -1)
        if root.entry.recording.source_type is SourceType.HARMONIZED_LEAD:
            root = root.normalize_level().apply_gain(gain_db)
            yield from (root, *self._sample_harmony_parts(root.apply_gain(4)))
            return
        for interval in (0, *_CHOIR_INTERVALS[rng.integers(len(_CHOIR_INTERVALS))]):
            part = root.bend_pitch(interval + rng.normal(0, 0.1))
            yield part.normalize_level().apply_gain(gain_db)

    def _sample_accompaniment(
        self, lead: AugmentedSource, key_reference: AugmentedSource | None
    ) -> Bus:
        rng, recording = self.rng, lead.entry.recording
        paired = self.sources.stems_by_song[recording.song]
        # Real pairs are few enough to be memorized, so they are used less often.
        is_synthetic = recording.source_type is SourceType.SYNTHETIC_VOCALS
        if paired and rng.random() < (0.85 if is_synthetic else 0.3):
            sources = [AugmentedSource.from_entry(e, lead.center_frame, lead.speed) for e in paired]
        else:
            # Of two candidates, prefer one whose bandwidth is close to that of the vocals.
            candidates = [self.sources.sample_entry(_ACCOMPANIMENT_WEIGHTS, rng) for _ in range(2)]
            first, second = sorted(
                filter(None, candidates),
                key=lambda e: abs(e.recording.bandwidth_hz - recording.bandwidth_hz) > 4000,
            )
            sources = self._sample_stems(first, key_reference)
            if rng.random() < 0.2:
                extra = self._sample_stems(second, key_reference)[:2]
                sources += [source.apply_gain(rng.uniform(-10, 0)) for source in extra]
        sources = [_apply_stem_effects(source, rng) for source in sources]
        is_mono = all(len(source.entry.channel_offsets) == 1 for source in sources)
        reverb = _sample_send_gain(-18, 0, 0.6 if is_mono else 0.12, rng)
        return Bus(sources, int(rng.integers(REVERB_COUNT)), reverb)

    def _sample_stems(
        self, first: IndexedRecording, key_reference: AugmentedSource | None
    ) -> list[AugmentedSource]:
        """Return ``first`` and, for most other stems of its song, that stem of a random song."""
        rng, entries, sources = self.rng, [first], []
        for sibling in self.sources.stems_by_song[first.recording.song]:
            if sibling is not first and rng.random() < 0.85:
                entries.append(self.sources.pools_by_stem[sibling.recording.stem].sample_entry(rng))
        for entry in entries:
            semitones = np.clip(rng.normal(0, 2.6), -7, 7)
            source = sample_excerpt(entry, self.frame_count, semitones, rng)
            source = source.match_chroma(key_reference) if key_reference else source
            sources.append(source.normalize_level().apply_gain(rng.normal(0, 3)))
        return sources


def _sample_unison(lead: AugmentedSource, rng: Generator) -> list[AugmentedSource]:
    """Return an ensemble of 5 to 11 takes, each with its own delay, drift and pan."""
    takes = [lead.create_double(rng) for _ in range(rng.integers(4, 11))]
    takes = [replace(take, positions=take.positions + rng.normal(2.5, 1.5)) for take in takes]
    takes = [lead, *(take.apply_pan(rng.uniform(-0.8, 0.8)) for take in takes)]
    return [take.apply_gain(-10 * np.log10(len(takes))) for take in takes]


def _sample_send_gain(min_db: float, max_db: float, probability: float, rng: Generator) -> float:
    return float(db_to_amplitude(rng.uniform(min_db, max_db)) * (rng.random() < probability))


def _sample_lead_pan(rng: Generator) -> float:
    if (draw := rng.random()) < 0.88:
        return rng.normal(0, 0.03)
    return rng.uniform(-1, 1) if draw < 0.98 else rng.uniform(1.3, 2.7)


def _simulate_microphone(
    source: AugmentedSource, is_studio: bool, rng: Generator
) -> AugmentedSource:
    source = source.apply_random_eq(rng.uniform(1.5, 3.5), rng)
    source = source.apply_filter(rng.uniform(25, 60), -3)
    if is_studio:  # high shelves at 3 and 9 kHz, and often a high-pass filter
        source = source.apply_eq(rng.uniform(1, 9) / (1 + (3000 / EQ_FREQUENCIES_HZ) ** 2))
        source = source.apply_eq(rng.uniform(0, 14) / (1 + (9000 / EQ_FREQUENCIES_HZ) ** 2))
        if rng.random() < 0.35:
            source = source.apply_filter(rng.uniform(80, 400), -int(rng.integers(1, 3)))
    if is_narrowband := rng.random() < 0.05:
        source = source.apply_filter(rng.uniform(200, 700), -2)
        source = source.apply_filter(rng.uniform(2500, 6000), 3)
    if rng.random() < (0.5 if is_narrowband else 0.1):
        source = replace(source, drive=rng.uniform(0.3, 2.5))
    return source


def _apply_stem_effects(source: AugmentedSource, rng: Generator) -> AugmentedSource:
    # Game music and karaoke have less energy at both ends of the spectrum than commercial mixes.
    if source.entry.recording.stem in ("", "accompaniment") and rng.random() < 0.65:
        source = source.match_spectrum(rng.uniform(0.5, 1))
    if rng.random() < 0.06:
        source = replace(source, drive=rng.uniform(0.7, 4))
    if rng.random() < 0.05:
        source = source.apply_filter(rng.uniform(2500, 9000), 3)
    if rng.random() < 0.06:
        source = source.apply_random_gate(rng)
    if len(source.entry.channel_offsets) == 1:
        source = source.apply_pan(rng.normal(0, 0.3) * (rng.random() < 0.5))
    else:
        source = source.scale_width(rng.choice([-1, 1]) * rng.uniform(0.4, 1.4))
    return source.apply_random_eq(rng.uniform(1.2, 3), rng)


def _label_lead(sources: Sequence[AugmentedSource]) -> Array:
    """Return the first source's pitch, with NaN where another pitch has a similar power."""
    lead, *parts = sources
    f0_hz, threshold = lead.audible_f0_hz, np.maximum(0.7 * smooth_curve(lead.power, 5), 0.01)
    for part in parts:
        has_other_pitch = ~(np.abs(part.f0_hz - f0_hz) <= 0.03 * f0_hz) & (part.f0_hz != 0)
        f0_hz = np.where(has_other_pitch & (smooth_curve(part.power, 5) > threshold), np.nan, f0_hz)
    return f0_hz
