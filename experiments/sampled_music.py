"""Random solos and ensembles, rendered with General MIDI soundfonts and free of codec artifacts."""

import struct
import subprocess
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import mido
import numpy as np
import soundfile
from mido.midifiles.meta import encode_variable_int
from scipy.ndimage import median_filter

from sepmelody.dsp.pitch import hz_to_midi
from sepmelody.dsp.sequences import find_runs
from sepmelody.synth.notes import degree_to_midi, generate_melody

SOUNDFONTS = ("/usr/share/sounds/sf2/FluidR3_GM.sf2", "/usr/share/sounds/sf3/MuseScore_General.sf3")
SAMPLE_RATE, F0_FRAME_RATE = 32_000, 50
CLIP_S, GAP_S = 18, 2
DRUM_CHANNEL = 9
BEND_RANGE_SEMITONES = 12
# MIDI controller numbers.
DATA_ENTRY, VOLUME, PAN, EXPRESSION, REVERB, RPN_LSB, RPN_MSB = 6, 7, 10, 11, 91, 100, 101

# General MIDI programs by family, with the MIDI pitch at the center of each one's range.
# Choir and voice programs are excluded.
LEAD_PROGRAMS = {
    "keys": dict.fromkeys([0, 4, 11, 16, 18, 19], 68),
    "free reed": dict.fromkeys([20, 21, 22, 23], 68),
    "guitar": dict.fromkeys([24, 25, 26, 27, 29, 30], 64),
    "bowed": {40: 74, 41: 65, 42: 54, 44: 68, 48: 70, 110: 72},
    "brass": {56: 69, 57: 55, 58: 43, 59: 69, 60: 60, 61: 64},
    "saxophone": {64: 71, 65: 65, 66: 58, 67: 49},
    "reed": {68: 73, 69: 66, 70: 51, 71: 66, 109: 70, 111: 70},
    "flute": {72: 86, 73: 77, 74: 76, 75: 72, 77: 70, 79: 76},
    "synthesiser": dict.fromkeys([62, 80, 81, 82, 84, 87], 66),
}
# The chord programs, the bass programs, the lead programs and the probability of drums.
STYLES = {
    "rock": ([27, 28, 29, 30, 30, 18], [33, 34], [29, 30], 1.0),
    "folk": ([24, 25, 25, 25, 105, 21], [32], [22, 25, 40, 73, 110], 0.3),
    "ballad": ([0, 1, 4, 5, 25, 48, 49, 89], [32, 33, 35], [0, 42, 65, 68], 0.5),
    "jazz": ([0, 0, 4, 11, 16, 26], [32], [0, 26, 56, 57, 59, 65, 66, 71], 0.8),
    "chamber": ([0, 6, 19, 40, 41, 46, 48, 49, 60, 71], [42, 43, 70], [40, 40, 42, 68, 71, 73], 0),
    "pop": ([2, 7, 27, 50, 61, 62, 81, 88, 90], [36, 38, 39], [61, 80, 81], 1.0),
}


@dataclass
class MidiSequence:
    """A clip's MIDI events, as pairs of a time in seconds and the bytes of a message."""

    rng: np.random.Generator
    events: list = field(default_factory=list)

    def add_message(self, time_s, message_type, channel, **values):
        message = mido.Message(message_type, channel=channel, **values)
        self.events.append((float(np.clip(time_s, 0, CLIP_S)), message.bytes()))

    def add_control_change(self, time_s, channel, control, value):
        value = int(np.clip(value, 0, 127))
        self.add_message(time_s, "control_change", channel, control=control, value=value)

    def add_pitch_bend(self, time_s, channel, semitones):
        pitch = int(np.clip(semitones / BEND_RANGE_SEMITONES, -1, 1) * 8191)
        self.add_message(time_s, "pitchwheel", channel, pitch=pitch)

    def initialize_channel(self, channel, program, pan=64, volume=100):
        self.add_message(0, "program_change", channel, program=int(program))
        controls = {PAN: pan, VOLUME: volume, EXPRESSION: 127}
        controls |= {RPN_MSB: 0, RPN_LSB: 0, DATA_ENTRY: BEND_RANGE_SEMITONES}
        controls[REVERB] = self.rng.uniform(0, 90) * (pan != 64)
        for control, value in controls.items():
            self.add_control_change(0, channel, control, value)
        self.add_pitch_bend(0, channel, 0)

    def add_note(self, channel, onset_s, offset_s, midi, velocity=90):
        """Add a note with a random delay and a random change of ``velocity``."""
        if onset_s < CLIP_S - 0.1:
            midi = int(np.clip(midi, 24, 105))
            velocity = int(np.clip(velocity + self.rng.normal(0, 9), 25, 127))
            onset_s += self.rng.uniform(0.002, 0.015)
            self.add_message(onset_s, "note_on", channel, note=midi, velocity=velocity)
            self.add_message(max(offset_s, onset_s + 0.03), "note_off", channel, note=midi)

    def add_random_melody(self, channel, tonic, beat_s):
        """Add a melody with portamento, vibrato and a dynamic ramp on each note."""
        rng = self.rng
        vibrato_depth, vibrato_hz = rng.choice([0, 0.15, 0.3, 0.5]), rng.uniform(4.5, 6.8)
        for onset_s, offset_s, midi in generate_melody(CLIP_S, tonic, beat_s, rng):
            duration_s = offset_s - onset_s
            self.add_note(channel, onset_s, onset_s + duration_s * rng.uniform(0.85, 1), midi)
            portamento_depth = rng.exponential(0.8) * (rng.random() < vibrato_depth)
            crescendo = rng.uniform(-35, 35)
            for elapsed_s in np.arange(0, duration_s, 0.015):
                phase, time_s = 2 * np.pi * vibrato_hz * elapsed_s, onset_s + elapsed_s
                vibrato = vibrato_depth * min(elapsed_s / 0.3, 1) * np.sin(phase)
                portamento = portamento_depth * np.exp(-elapsed_s / 0.06)
                self.add_pitch_bend(time_s, channel, vibrato - portamento)
                expression = 105 + crescendo * (elapsed_s / duration_s - 0.5)
                self.add_control_change(time_s, channel, EXPRESSION, expression)

    def add_pitch_track(self, channel, f0_hz, center_midi):
        """Add the notes of a vocal pitch track, with a fraction of its deviations as pitch bend."""
        midi, voiced = hz_to_midi(np.maximum(f0_hz, 1)), f0_hz > 0
        midi += round(center_midi - np.median(midi[voiced]))
        rounded, bend_scale = median_filter(midi, 11).round(), self.rng.uniform(0.2, 1)
        for pitch in np.unique(rounded[voiced]):
            for start, stop in find_runs((rounded == pitch) & voiced):
                if stop - start > 3:
                    self.add_note(channel, start / F0_FRAME_RATE, stop / F0_FRAME_RATE, pitch)
                    for frame in range(start, stop):
                        semitones = bend_scale * (midi[frame] - pitch)
                        self.add_pitch_bend(frame / F0_FRAME_RATE, channel, semitones)


def generate_solo(program, center_midi, f0_tracks, rng):
    """Return a sequence in which ``program`` plays one of ``f0_tracks`` or a random melody."""
    sequence = MidiSequence(rng)
    sequence.initialize_channel(0, program)
    center_midi += rng.integers(-5, 6)
    f0_hz = f0_tracks[rng.integers(len(f0_tracks))]
    f0_hz = np.resize(np.roll(f0_hz, rng.integers(len(f0_hz))), F0_FRAME_RATE * CLIP_S)
    if rng.random() < 0.4:
        sequence.add_pitch_track(0, f0_hz, center_midi)
    else:
        sequence.add_random_melody(0, center_midi, rng.uniform(0.25, 1.3))
    return sequence


def generate_ensemble(style, rng):
    """Return a sequence with chord parts and, at random, a bass, lead parts and drums."""
    chord_programs, bass_programs, lead_programs, drum_probability = STYLES[style]
    sequence, tonic, beat_s = MidiSequence(rng), rng.integers(48, 60), 60 / rng.uniform(65, 170)
    swing_delay = 0.16 if style == "jazz" or rng.random() < 0.1 else 0
    steps = np.arange(int(2 * CLIP_S / beat_s) + 20)  # eighth notes
    times_s = (steps / 2 + swing_delay * (steps % 2)) * beat_s
    roots = np.repeat(rng.choice([0, 0, 1, 2, 3, 3, 4, 4, 5, 5], len(steps)), rng.choice([4, 8]))
    for channel in range(rng.integers(1, 4)):
        program = rng.choice(chord_programs)
        sequence.initialize_channel(channel, program, rng.integers(0, 128), rng.integers(70, 110))
        _add_chord_part(sequence, channel, program, tonic, roots, times_s)
    if rng.random() < 0.8:
        sequence.initialize_channel(3, rng.choice(bass_programs), volume=rng.integers(85, 125))
        stride = rng.choice([1, 2, 2, 4])
        for step in range(0, len(steps) - stride, stride):
            degree = roots[step] + (rng.choice([0, 0, 0, 2, 4]) if step % 4 else 0)
            midi = degree_to_midi(tonic - 24, degree)
            sequence.add_note(3, times_s[step], times_s[step + stride], midi)
    for channel in (4, 5):
        if rng.random() < (0.7 if style in ("jazz", "chamber") else 0.25):
            program, pan = rng.choice(lead_programs), rng.integers(40, 90)
            sequence.initialize_channel(channel, program, pan, rng.integers(85, 127))
            lead_tonic = tonic + 12 * rng.integers(1, 3)
            sequence.add_random_melody(channel, lead_tonic, beat_s * rng.choice([0.5, 1, 2]))
    if rng.random() < drum_probability:
        _add_drum_part(sequence, style, times_s)
    return sequence


def _add_chord_part(sequence, channel, program, tonic, roots, times_s):
    rng = sequence.rng
    voicings = [(0, 4, 7, 9, 11, 14), (0, 2, 4, 7), (2, 6, 8, 11), (4, 7, 9)]
    is_distorted = program in (29, 30)
    voicing = (-7, -3, 0) if is_distorted else voicings[rng.integers(len(voicings))]
    is_arpeggio = not is_distorted and rng.random() < 0.35
    pattern = (rng.random(8) < (1 if is_arpeggio else rng.uniform(0, 1))) | (np.arange(8) == 0)
    steps = [step for step in range(len(times_s)) if pattern[step % 8]]
    strum_delay_s, legato = 0.012 * (24 <= program < 28), rng.choice([0.5, 0.97, 0.97])
    for step, next_step in pairwise(steps):
        onset_s = times_s[step]
        offset_s = onset_s + (times_s[next_step] - onset_s) * (2.9 if is_arpeggio else legato)
        direction = -1 if step % 2 else 1
        degrees = [voicing[step % len(voicing)]] if is_arpeggio else voicing[::direction]
        for index, degree in enumerate(degrees):
            midi = degree_to_midi(tonic - 12 * (len(voicing) > 4), roots[step] + degree)
            velocity = 85 - 15 * (step % 2)
            sequence.add_note(channel, onset_s + index * strum_delay_s, offset_s, midi, velocity)


def _add_drum_part(sequence, style, times_s):
    rng = sequence.rng
    kit = rng.choice([32, 40] if style == "jazz" else [0, 8, 16, 24, 25])
    sequence.initialize_channel(DRUM_CHANNEL, kit, 63, rng.integers(85, 127))
    cymbal = 51 if style == "jazz" else rng.choice([42, 42, 46, 51, 54, 70])
    kick_pattern = (rng.random(8) < 0.2) | (np.arange(8) % 4 == 0)
    for step, time_s in enumerate(times_s):
        is_hit = {cymbal: True, 36: kick_pattern[step % 8], 38: step % 4 == 2, 49: step % 48 == 0}
        is_fill = step % 32 > 28 or (step % 4 == 2 and rng.random() < 0.1)
        is_hit[rng.choice([38, 43, 45, 48])] = is_fill
        for drum in filter(is_hit.get, is_hit):
            sequence.add_note(DRUM_CHANNEL, time_s, time_s + 0.1, drum, 100)


def render_sequences(sequences, soundfont):
    """Yield each sequence's (samples, 2) at ``SAMPLE_RATE``, normalized to a peak of 0.9."""
    event_lists = [sequence.events for sequence in sequences]
    for samples in render_events(event_lists, soundfont, SAMPLE_RATE, CLIP_S + GAP_S):
        clip = samples[: CLIP_S * SAMPLE_RATE]
        yield 0.9 * clip / np.abs(clip).max()


def render_events(event_lists, soundfont, sample_rate, slot_s, options=()):
    """Yield (``slot_s`` * ``sample_rate``, 2) for each list of (time in seconds, message bytes).

    One FluidSynth process renders them all, because loading ``soundfont`` is slow. The MIDI file
    is encoded directly, because creating a mido message for each event is slow too.
    """
    track, previous_tick = bytearray(), 0
    for index, events in enumerate(event_lists):
        for time_s, message in sorted(events, key=lambda event: event[0]):
            tick = round(1000 * (index * slot_s + time_s))
            track += bytes([*encode_variable_int(tick - previous_tick), *message])
            previous_tick = tick
    track += bytes([*encode_variable_int(1000 * slot_s), 0xFF, 0x2F, 0])  # end of track
    # Format 0 with 500 ticks per beat: at the default tempo, one tick is 1 ms.
    header = struct.pack(">4sI3H4sI", b"MThd", 6, 0, 1, 500, b"MTrk", len(track))
    with TemporaryDirectory() as directory:
        midi_path, audio_path = Path(directory, "clips.mid"), Path(directory, "clips.wav")
        midi_path.write_bytes(header + track)
        command = ["fluidsynth", "-niq", "-C0", "-O", "float", "-r", str(sample_rate), *options]
        subprocess.run([*command, "-F", audio_path, soundfont, midi_path], check=True)
        with soundfile.SoundFile(audio_path) as file:
            for _ in event_lists:
                yield file.read(slot_s * sample_rate)
