"""Sources that the recordings lack: resynthesized, sustained, harmonized and synthetic ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.random import Generator
from scipy.ndimage import median_filter

from sepmelody.dsp.pitch import hz_to_midi, midi_to_hz
from sepmelody.dsp.resample import resample_array
from sepmelody.dsp.sequences import find_runs, smooth_curve
from sepmelody.synth import oscillator, singer
from sepmelody.synth.instruments import render_parts, sample_timbre
from sepmelody.synth.notes import MAJOR_SCALE, generate_melody
from sepmelody.synth.oscillator import CONTROL_HOP, CONTROL_RATE, generate_drift
from sepmelody.synth.song import generate_song
from sepmelody.training.recordings import HOP_LENGTH, MAX_MIDI, SAMPLE_RATE, Recording, SourceType
from sepmelody.types import Array

type LabeledSamples = tuple[Array, Array]  # mono samples, and each frame's pitch in Hz

_FRAME_COUNT = 1_000
_MIN_SONG_SEED = 1 << 32  # disjoint from the seeds of `sepmelody.example`
_VIBRATO_DEPTHS = {"plain": (0, 0.4), "operatic": (0.3, 1.6), "straight": (0, 0.1)}
_SCALE_MIDI = (12 * np.arange(-2, 12)[:, None] + MAJOR_SCALE).ravel()
# The intervals of the two harmony parts from the lead, in scale degrees.
_VOICINGS = [(2, 4), (2, -3), (-2, 2), (-2, -5), (2, -5), (-2, 3), (2, 7), (-2, -7), (2, 5), (3, 5)]


class SourceSynthesizer:
    """Generates 10 s recordings, some from ``vocals``, sampled by the square root of duration."""

    def __init__(self, vocals: Sequence[Recording]) -> None:
        weights = np.sqrt([len(recording.power) / CONTROL_RATE for recording in vocals])
        self._vocals, self._probabilities = vocals, weights / weights.sum()

    def generate_recordings(self, rng: Generator) -> Iterator[Recording]:
        """Yield the recordings of one preprocessing job."""
        for _ in range(4):
            yield from _generate_harmonized_set(self._sample_vocals(rng), rng)
        for _ in range(2):
            samples, f0_hz = resynthesize_vocals(self._sample_vocals(rng), _FRAME_COUNT, rng)
            yield _create_recording(SourceType.RESYNTHESIZED_VOCALS, samples, f0_hz)
        for _ in range(2):
            samples, f0_hz = sustain_vowels(origin := self._sample_vocals(rng), _FRAME_COUNT, rng)
            yield _create_recording(SourceType.RESYNTHESIZED_VOCALS, samples, f0_hz, origin)
        rng.random()  # an unused draw in each case keeps the cache files of a key reproducible
        yield _create_recording(SourceType.SYNTHETIC_VOCALS, *generate_vocals(_FRAME_COUNT, rng))
        rng.random()
        samples = generate_instrument(_FRAME_COUNT, rng)
        yield _create_recording(SourceType.SYNTHETIC_INSTRUMENT, samples, None)
        for _ in range(2):
            seed = _MIN_SONG_SEED + int(rng.integers(1 << 32))
            song, name = generate_song(_FRAME_COUNT / CONTROL_RATE, seed), f"generated {seed}"
            f0_hz = song.melody.at(np.arange(_FRAME_COUNT) / CONTROL_RATE)
            yield _create_recording(SourceType.SYNTHETIC_VOCALS, song.vocals[0], f0_hz, song=name)
            source_type = SourceType.SYNTHETIC_ACCOMPANIMENT
            yield _create_recording(source_type, song.accompaniment, None, song=name)

    def _sample_vocals(self, rng: Generator) -> Recording:
        return self._vocals[rng.choice(len(self._vocals), p=self._probabilities)]


def _create_recording(
    source_type: SourceType,
    samples: Array,
    f0_hz: Array | None,
    origin: Recording | None = None,
    song: str = "",
) -> Recording:
    """``samples`` have the rate and the bandwidth of ``origin``, or else of the synthesizer."""
    samples, rate = np.atleast_2d(samples), SAMPLE_RATE if origin else oscillator.SAMPLE_RATE
    names = {"group": source_type, "song": song}
    recording = Recording.from_samples(source_type, samples, rate, f0_hz, **names)
    return replace(recording, bandwidth_hz=origin.bandwidth_hz) if origin else recording


def generate_vocals(frame_count: int, rng: Generator) -> LabeledSamples:
    skip = int(rng.integers(0, 60))
    duration_s = (frame_count + skip) / CONTROL_RATE
    notes = generate_melody(duration_s, _sample_register(78, rng), rng.uniform(0.3, 1.2), rng)
    depth = 1.2 * rng.random() ** 2
    samples, f0_hz = singer.synthesize_singing(notes, frame_count + skip, rng, vibrato_depth=depth)
    return samples[skip * CONTROL_HOP :], f0_hz[skip:]


def generate_instrument(frame_count: int, rng: Generator) -> Array:
    """Synthesize a bass or lead line, an arpeggio or chords."""
    skip = int(rng.integers(0, 60))
    duration_s = (frame_count + skip) / CONTROL_RATE
    tonic = rng.integers(26, 88) + rng.normal(0, 0.15)
    notes = generate_melody(duration_s, tonic, rng.uniform(0.22, 1.3), rng)
    parts, draw = [notes], rng.random()
    percussive = rng.random() < 0.45 or draw > 0.85
    if draw > 0.85:  # an arpeggio: each note overlaps the next two
        parts = [[note._replace(offset_s=duration_s) for note in notes[i::3]] for i in range(3)]
    elif draw > 0.55:  # chords, or a detuned unison
        voicing = [(0, 4, 7), (0, 3, 7), (0, 7, 12), (0, -5, -9), (0, 0.1, -0.12)][rng.integers(5)]
        parts = [[note._replace(midi=note.midi + step) for note in notes] for step in voicing]
    timbre = sample_timbre(rng, percussive=percussive)
    samples = render_parts(parts, timbre, frame_count + skip, rng)
    if rng.random() < 0.2:
        samples = oscillator.apply_saturation(samples, rng.uniform(1, 10))
    return samples[skip * CONTROL_HOP :]


def resynthesize_vocals(recording: Recording, frame_count: int, rng: Generator) -> LabeledSamples:
    """Resynthesize an excerpt's spectral envelope in another register and style.

    Amateur recordings have few long notes, with either no vibrato or an operatic one.
    """
    style = str(rng.choice(list(_VIBRATO_DEPTHS), p=[0.25, 0.35, 0.4]))
    stretch = rng.uniform(0.8, 1.6)
    frames = np.arange(int(frame_count / stretch) + 2)
    start = int(rng.integers(len(recording.f0_hz)))
    labels_hz = recording.read_f0(start + frames)
    voiced = labels_hz > 0
    if voiced.mean() < 0.25 or np.isnan(labels_hz).mean() > 0.25:
        return generate_vocals(frame_count, rng)
    contour = np.interp(frames, frames[voiced], hz_to_midi(labels_hz[voiced]))
    samples = recording.read_samples(start, len(frames))
    samples = resample_array(samples, SAMPLE_RATE, oscillator.SAMPLE_RATE)
    envelope = singer.measure_envelope(samples, midi_to_hz(contour))

    durations = np.full(len(frames), stretch)  # of each input frame, in output frames
    if style != "plain":
        durations += _sample_vowel_extensions(voiced, rng)
    positions = np.interp(np.arange(frame_count), np.cumsum(durations) - durations[0], frames)
    semitones = _sample_register(83 if style == "operatic" else 76, rng) - np.median(contour)
    midi = np.interp(positions, frames, contour) + semitones
    if style == "straight":
        notes = median_filter(midi, 41, mode="nearest").round()
        notes = smooth_curve(notes, int(rng.integers(3, 9)))
        midi = notes + rng.uniform(0, 0.5) * (midi - notes) + rng.uniform(-0.5, 0.5)
    midi += oscillator.generate_vibrato(frame_count, rng.uniform(*_VIBRATO_DEPTHS[style]), rng)
    midi += rng.uniform(0.01, 0.05) * generate_drift(frame_count, 2, rng)
    f0_hz, bin_count = midi_to_hz(np.clip(midi, 35, MAX_MIDI)), envelope.shape[1]
    bins = np.arange(bin_count) / 2 ** ((0.15 * semitones + rng.normal(0, 1)) / 12)  # formant shift
    envelope = singer.interpolate_rows(envelope.T, np.tile(positions, (bin_count, 1))).T
    envelope = singer.interpolate_rows(envelope, np.tile(bins, (frame_count, 1)))
    if style == "operatic":  # the singer's formant
        peak = np.exp(-0.5 * ((oscillator.ENVELOPE_HZ - rng.uniform(2400, 3400)) / 400) ** 2)
        envelope *= oscillator.db_to_amplitude(rng.uniform(0, 18) * peak)
    voiced = labels_hz[positions.round().astype(int)] != 0
    samples = singer.synthesize_voice(f0_hz, voiced, envelope, rng.uniform(0.03, 0.4), rng)
    return samples, f0_hz * voiced


def _sample_register(max_midi: float, rng: Generator) -> float:
    """Return a median pitch up to ``max_midi`` or, rarely, in the whistle register."""
    return rng.uniform(82, 94) if rng.random() < 0.08 else rng.uniform(40, max_midi)


def _sample_vowel_extensions(voiced: Array, rng: Generator) -> Array:
    """Return additional output frames for each input frame, which sustain up to three vowels."""
    frames, extensions = np.arange(len(voiced)), np.zeros(len(voiced))
    interior = smooth_curve(voiced * 1.0, 10) ** 8 + 1e-9
    weights = interior * np.exp(-frames / 200)  # late frames are truncated after the extension
    for center in rng.choice(len(voiced), 3, p=weights / weights.sum()):
        window = interior * np.exp(-0.5 * ((frames - center) / 5) ** 2)
        extensions += (20 + rng.exponential(130)) * window / window.sum()
    return extensions


def sustain_vowels(recording: Recording, frame_count: int, rng: Generator) -> LabeledSamples:
    """Return an excerpt at ``SAMPLE_RATE``, with some stable vowels extended by 1 to 10 s."""
    origin = int(rng.integers(len(recording.f0_hz)))
    f0_hz = recording.read_f0(origin + np.arange(frame_count))
    runs = find_runs((f0_hz > 0) & (np.abs(np.diff(f0_hz, prepend=0)) < 0.008 * f0_hz))
    vowels = [(start, stop) for start, stop in runs if stop - start >= 16 and rng.random() < 0.6]
    segments, previous = [], 0
    for start, stop in vowels:
        center, ramp = (start + stop) // 2, np.arange(int(rng.uniform(100, 1000)))
        drift = generate_drift(len(ramp), 25, rng) * np.minimum(ramp, ramp[::-1]).clip(0, 20) / 20
        radius = min((stop - start) / 2 - 5, 10)
        segments += [np.arange(previous, center), center + np.tanh(drift) * radius]
        previous = center
    positions = np.concatenate([*segments, np.arange(previous, frame_count)])[:frame_count]
    samples = recording.read_samples(origin - 3, frame_count + 11)
    return _apply_wsola(samples, positions + 3), recording.read_f0(origin + positions)


def _apply_wsola(samples: Array, positions: Array) -> Array:
    """Overlap-add grains from near the frames ``positions``, aligned by cross-correlation."""
    length, radius = 2 * HOP_LENGTH, 3 * HOP_LENGTH // 4
    output = np.zeros((len(positions) + 1) * HOP_LENGTH, np.float32)
    start = round(positions[0] * HOP_LENGTH) - length
    for frame, target in enumerate((positions * HOP_LENGTH).round().astype(int) - HOP_LENGTH):
        start += HOP_LENGTH
        if abs(start - target) > radius:
            candidates = samples[target - radius : target + radius + length]
            start = target - radius + np.correlate(candidates, samples[start:][:length]).argmax()
        output[frame * HOP_LENGTH :][:length] += _build_window(length) * samples[start:][:length]
    return output[HOP_LENGTH:]


def _generate_harmonized_set(origin: Recording, rng: Generator) -> Iterator[Recording]:
    """Yield a lead and two harmony parts, or nothing if too little of the excerpt is voiced."""
    if rng.random() < 0.4:
        samples, f0_hz = sustain_vowels(origin, _FRAME_COUNT, rng)
    else:
        start = int(rng.integers(len(origin.f0_hz)))
        samples = origin.read_samples(start, _FRAME_COUNT)
        f0_hz = origin.read_f0(start + np.arange(_FRAME_COUNT))
    if np.mean(f0_hz > 0) >= 0.4 and np.isnan(f0_hz).mean() <= 0.25:
        song = f"harmonized {rng.integers(1 << 62)}"
        for index, part in enumerate(generate_harmonies(samples, f0_hz, rng)):
            source_type = SourceType.HARMONY if index else SourceType.HARMONIZED_LEAD
            yield _create_recording(source_type, *part, origin, song)


def generate_harmonies(samples: Array, f0_hz: Array, rng: Generator) -> Iterator[LabeledSamples]:
    """Yield a lead and two diatonic harmony parts. Half of the leads are pitch-corrected."""
    voiced, frames = f0_hz > 0, np.arange(len(f0_hz))
    midi = np.interp(frames, frames[voiced], hz_to_midi(f0_hz[voiced]))
    notes = median_filter(midi, 25, mode="nearest")
    scales = _SCALE_MIDI + np.arange(0, 12, 0.25)[:, None]
    scale = scales[np.abs(notes[voiced][::4, None, None] - scales).min(-1).sum(0).argmin()]
    degrees = median_filter(np.abs(notes[:, None] - scale).argmin(-1), 9, mode="nearest")
    transposition = 0.0
    for interval in (0, *_VOICINGS[rng.integers(len(_VOICINGS))]):
        if interval == 0 and rng.random() < 0.5:
            yield samples, f0_hz
            continue
        transposition = rng.uniform(-4, 4) if interval == 0 else transposition
        target = smooth_curve(scale[degrees + interval], int(rng.integers(2, 8))) + transposition
        target += rng.random() ** 1.5 * (midi - notes)
        target += rng.uniform(0.01, 0.14) * (interval != 0) * generate_drift(len(frames), 20, rng)
        target += rng.uniform(0.01, 0.04) * generate_drift(len(frames), 2, rng)
        target_hz = np.where(voiced, midi_to_hz(target), f0_hz)
        yield shift_pitch(samples, f0_hz, target_hz), target_hz


def shift_pitch(samples: Array, f0_hz: Array, target_hz: Array) -> Array:
    """Shift the voiced frames from ``f0_hz`` to ``target_hz`` by TD-PSOLA, keeping the formants."""
    margin = 4 * HOP_LENGTH  # longer than two periods of the lowest pitch
    padded = np.pad(samples, margin)
    shifted, voiced = np.zeros_like(padded), f0_hz > 0
    for start, stop in find_runs(voiced):
        periods = (SAMPLE_RATE / f0_hz[start:stop].clip(55)).round().astype(int).repeat(HOP_LENGTH)
        offset = margin + start * HOP_LENGTH
        marks = _find_pitch_marks(padded, offset, periods)
        cycles = np.cumsum(np.repeat(target_hz[start:stop] / SAMPLE_RATE, HOP_LENGTH))
        positions = np.searchsorted(cycles, np.arange(cycles[-1]))
        nearest = np.interp(positions + offset, marks, np.arange(len(marks))).round().astype(int)
        for position, mark in zip(positions, marks[nearest], strict=True):
            period, center = periods[position], offset + position
            grain = padded[mark - period : mark + period] * _build_window(2 * period)
            shifted[center - period : center + period] += grain
    shifted = shifted[margin:-margin]
    input_power, shifted_power = (
        smooth_curve(np.square(signal).reshape(-1, HOP_LENGTH).mean(1) * voiced, 4)
        for signal in (samples, shifted)
    )
    gain = np.sqrt(input_power / (shifted_power + 1e-8)).clip(0, 4)
    frames = np.arange(len(samples)) / HOP_LENGTH - 0.5
    gain, mix = (np.interp(frames, np.arange(len(voiced)), curve) for curve in (gain, voiced))
    return np.asarray(mix * gain * shifted + (1 - mix) * samples, np.float32)


def _find_pitch_marks(samples: Array, offset: int, periods: Array) -> Array:
    """Return one index per period from ``offset`` on, aligned by cross-correlation."""
    marks = [offset + int(np.abs(samples[offset : offset + periods[0]]).argmax())]
    while (mark := marks[-1]) < offset + len(periods):
        period = periods[mark - offset]
        half, radius = period // 2, max(period // 12, 1)
        start, template = mark + period - radius, samples[mark - half : mark + half]
        candidates = samples[start - half : start + 2 * radius + half]
        marks.append(start + int(np.correlate(candidates, template).argmax()))
    return np.array(marks)


@cache
def _build_window(length: int) -> Array:
    return np.hanning(length + 1)[:-1].astype(np.float32)
