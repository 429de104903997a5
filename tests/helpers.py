"""Signal generators, file writers and model factories shared by the tests."""

import subprocess
import sys
import time
from fractions import Fraction
from itertools import zip_longest

import av
import mido
import numpy as np
import soundfile
import torch

from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.models import HannBumps, Parameters, source_spectra
from sepmelody.transcription.harmony.key import Key
from sepmelody.transcription.rhythm.grid import BeatGrid, Metre
from sepmelody.transcription.types import SongAnalysis
from sepmelody.types import Melody


def generate_tone(duration_s, sample_rate=16_000, channels=1, frequency_hz=440.0):
    times = np.arange(round(duration_s * sample_rate)) / sample_rate
    waves = [0.4 * np.sin(2 * np.pi * frequency_hz * (1 + c / 4) * times) for c in range(channels)]
    return np.float32(waves)


def write_wav(path, samples, sample_rate=16_000, subtype="FLOAT", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        soundfile.write(
            file, np.asarray(samples).T, sample_rate, subtype, **{"format": "WAV", **options}
        )
    return path


def encode_media(path, streams, sample_rate, codec, *, video_s=0, options=None, container=None):
    """Write one audio stream for each (channels, samples) array, with FFmpeg."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container, container_options=options or {}) as file:
        layouts = [f"{len(samples)}c" for samples in streams]
        # The default AAC coder of av 19.2 hangs on 16 kHz mono that starts with silence.
        codec_options = {"aac_coder": "twoloop"} if codec == "aac" else {}
        audio_streams = [
            file.add_stream(codec, sample_rate, codec_options, layout=layout) for layout in layouts
        ]
        for stream in audio_streams if codec == "wmav2" else ():
            stream.cctx.bit_rate = 64_000  # this encoder has no default
        if video_s:
            video = file.add_stream("mpeg4", 5, width=16, height=16)
            for index in range(5 * video_s):
                image = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
                image.pts = index
                file.mux(video.encode(image))
            file.mux(video.encode(None))
        for stream, samples, layout in zip(audio_streams, streams, layouts, strict=True):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
            frame.rate, frame.pts, frame.time_base = sample_rate, 0, Fraction(1, sample_rate)
            file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def write_track(directory, song, *, labels=True, subtype="FLOAT"):
    """Write a generated song in the layout of `dataset=folder`."""
    write_wav(directory / "vocals.wav", song.vocals.numpy(), subtype=subtype)
    write_wav(directory / "accompaniment.wav", song.accompaniment.numpy(), subtype=subtype)
    if labels:
        rows = np.column_stack([song.melody.times, song.melody.f0_hz])
        np.savetxt(directory / "f0.csv", rows, "%.3f", ",")
    return directory


def run_python(*arguments, cwd=None, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)


def create_random_parameters(batch=(), bins=33, frames=12, pitches=5, filters=3, rank=2, seed=0):
    """Return a small float64 model that has every pitch as a candidate."""
    rng = torch.Generator().manual_seed(seed)

    def draw_positive(*shape):
        return 0.1 + torch.rand(*shape, generator=rng, dtype=torch.float64)

    hz = torch.linspace(0, 2000, bins, dtype=torch.float64)
    f0 = midi_to_hz(55 + 2 * torch.arange(pitches, dtype=torch.float64))
    omega, nu = draw_positive(*batch, filters), draw_positive(*batch, pitches + 1, 1)
    return Parameters(
        sources=source_spectra(f0, hz),
        filter_basis=HannBumps(6)(hz),
        filter_weights=draw_positive(*batch, 6, filters),
        filter_prior=omega / omega.sum(-1, keepdim=True),
        candidates=torch.arange(pitches)[:, None].expand(*batch, pitches, frames),
        pitch_prior=(nu / nu.sum(-2, keepdim=True)).expand(*batch, -1, frames),
        gains=draw_positive(*batch, filters, pitches, frames),
        dictionary=draw_positive(*batch, bins, rank),
        activations=draw_positive(*batch, rank, frames),
    )


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def write_midi(path, parts, tempi=((0, 500_000),), names=()):
    """Write one track for each (channel, notes), where times are in beats."""
    tracks = [[(beat, mido.MetaMessage("set_tempo", tempo=tempo)) for beat, tempo in tempi]]
    for (channel, notes), name in zip_longest(parts, names, fillvalue=""):
        events = [(0, mido.MetaMessage("track_name", name=name))]
        for message_type, index in (("note_off", 1), ("note_on", 0)):
            events += [
                (n[index], mido.Message(message_type, channel=channel, note=int(n[2])))
                for n in notes
            ]
        tracks.append(events)
    file = mido.MidiFile(ticks_per_beat=480)
    for events in tracks:
        track, previous_tick = file.add_track(), 0
        for beat, message in sorted(events, key=lambda event: round(event[0] * 480)):
            track.append(message.copy(time=round(beat * 480) - previous_tick))
            previous_tick = round(beat * 480)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save(path)
    return path


def create_steady_analysis(notes, duration_s, chords=()):
    """Return the analysis of a song in C major and 4/4 at 120 bpm, with a downbeat at 0 s."""
    times, beats = np.arange(0, duration_s + 0.01, 0.02), np.arange(-2, duration_s + 4.1, 0.5)
    f0_hz = sum((times >= a) * (times < b) * midi_to_hz(midi + 0.2) for a, b, midi in notes)
    grid = BeatGrid(beats, np.arange(0, len(beats), 4), Metre(4), 120.0)
    measured_midi = np.array([note.midi + 0.2 for note in notes])
    melody = Melody.from_f0(times, f0_hz)
    return SongAnalysis(melody, notes, measured_midi, 0.0, grid, Key(0), "Tune", "Band", chords)
