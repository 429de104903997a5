"""Indexes remain usable across releases and weights."""

import sqlite3
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_wav

import sepmelody
from sepmelody.cli import main
from sepmelody.datasets.search import synthesize_hum
from sepmelody.io.midi import MidiMelody
from sepmelody.prior.weights import Weights
from sepmelody.retrieval.symbolic_matcher import SymbolicMatcher
from sepmelody.types import Note


def build_notes(boundaries_s, pitches):
    return [Note(*span, midi) for span, midi in zip(pairwise(boundaries_s), pitches, strict=True)]


# The melodies of the recording and of the MIDI file in index_0.1.0.sql.
RECORDING_NOTES = build_notes(
    [2.05, 3.08, 3.59, 4.1, 5.13, 5.64, 6.15, 6.41, 6.67, 7.18, 7.69, 8.21, 9.74],
    [57, 55, 53, 50, 52, 50, 52, 50, 53, 50, 50, 53],
)
MIDI_NOTES = build_notes([i / 4 for i in range(11)], [60, 64, 62, 67, 65, 69, 72, 71, 67, 64])


@pytest.fixture
def released_index(tmp_path):
    with closing(sqlite3.connect(tmp_path / "index")) as database:
        database.executescript(Path(__file__).with_name("index_0.1.0.sql").read_text("utf-8"))
    return tmp_path / "index"


def read_descriptor_rows(path):
    with closing(sqlite3.connect(path)) as database:
        return set(database.execute("SELECT * FROM descriptions"))


def test_released_index_is_searchable_and_not_modified(released_index):
    original_bytes, index = released_index.read_bytes(), sepmelody.SongIndex(released_index)
    assert [(song.path.name, song.title, song.searchable) for song in index.songs()] == [
        ("quiet.wav", None, False),
        ("scale.mid", None, True),
        ("sung.flac", "月亮", True),
    ]
    best = index.search(MidiMelody([RECORDING_NOTES]))[0]
    assert (best.path.name, best.artist) == ("sung.flac", "A & B")
    assert (best.start_s, best.end_s) == pytest.approx((2.05, 9.74), abs=0.3)
    hum = synthesize_hum(RECORDING_NOTES, np.random.default_rng(0))
    assert index.search(hum)[0].path.name == "sung.flac"
    assert index.search(MidiMelody([MIDI_NOTES]))[0].path.name == "scale.mid"
    symbolic_index = sepmelody.SongIndex(released_index, matcher=SymbolicMatcher())
    best = symbolic_index.search(MidiMelody([MIDI_NOTES]))[0]
    assert (best.path.name, best.score > 0.8) == ("scale.mid", True)
    assert released_index.read_bytes() == original_bytes


def test_released_index_accepts_new_songs(released_index, tmp_path, song):
    original_rows, index = read_descriptor_rows(released_index), sepmelody.SongIndex(released_index)
    path = write_wav(tmp_path / "new.wav", song.mixture.numpy())
    assert index.add(path).added == [path]
    assert original_rows < read_descriptor_rows(released_index)
    assert index.search(MidiMelody([song.notes]))[0].path == path
    assert index.search(MidiMelody([RECORDING_NOTES]))[0].path.name == "sung.flac"


def test_new_weights_reindex_songs_only_on_refresh(tmp_path, song):
    old_weights = Weights.read()
    with torch.no_grad():
        next(old_weights.prior.parameters()).mul_(0.99)
    old_weights.save(tmp_path / "old.safetensors")
    first = write_wav(tmp_path / "songs" / "first.wav", song.mixture.numpy())
    index = sepmelody.SongIndex(tmp_path / "index")
    command = ["index", str(first.parent), "-o", str(index.path)]
    assert main([*command, "--weights", str(tmp_path / "old.safetensors")]) == 0
    original_rows = read_descriptor_rows(index.path)
    second = write_wav(first.with_name("second.wav"), sepmelody.example(6, seed=2).mixture.numpy())
    report = index.add(first.parent)
    assert (report.known, report.added, report.other_analysis) == ([first], [second], 1)
    assert original_rows < read_descriptor_rows(index.path)
    assert [match.path for match in index.search(MidiMelody([song.notes]))] == [first, second]
    assert index.add(first.parent, refresh=True).added == [first]
    assert index.add(first.parent).other_analysis == 0
