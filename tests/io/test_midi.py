import numpy as np
import pytest
from helpers import write_midi

from sepmelody.errors import AudioError
from sepmelody.io.midi import read_midi_melody
from sepmelody.synth.notes import generate_melody

MELODY = generate_melody(32, 67, 1, np.random.default_rng(0))
CHORDS = [(b, b + 2, 55 + (0, 5, 7)[b % 3] + step) for b in range(0, 32, 2) for step in (0, 4, 7)]
BASS = [(b, b + 1, 36 + (0, 2, 4, 5, 7, 9, 11)[b % 7]) for b in range(32)]
ARPEGGIO = [(b / 4, (b + 1) / 4, 72 + (0, 4, 7, 12)[b % 4]) for b in range(128)]
DRUMS = [(b / 2, b / 2 + 0.1, 60 + b * 2 % 9) for b in range(64)]


def read_part_pitches(path):
    return [get_pitches(part) for part in read_midi_melody(path).parts]


def get_pitches(notes):
    return [note[2] for note in notes]


def test_melody_is_selected_among_accompaniment_parts(tmp_path):
    parts = [(9, DRUMS), (0, CHORDS), (1, BASS), (2, ARPEGGIO), (3, MELODY)]
    assert read_part_pitches(write_midi(tmp_path / "a.mid", parts)) == [get_pitches(MELODY)]


def test_melody_is_skyline_of_polyphonic_part(tmp_path):
    right_hand = [(b, b + 1, 72 + b % 5) for b in range(32)]
    left_hand = [(b / 2, b / 2 + 0.5, 48 + b % 2 * 7) for b in range(64)]
    path = write_midi(tmp_path / "a.mid", [(0, right_hand + left_hand)])
    assert read_part_pitches(path)[0] == get_pitches(right_hand)


def test_track_name_breaks_tie(tmp_path):
    harmony = [(on, off, midi + 3) for on, off, midi in MELODY]
    path = write_midi(
        tmp_path / "a.mid", [(0, harmony), (1, MELODY)], names=["Backing vocal", "VOCALS"]
    )
    assert read_part_pitches(path) == [get_pitches(MELODY)]


def test_times_follow_tempo_changes(tmp_path):
    notes = [(b, b + 1, 60 + b) for b in range(4)]
    path = write_midi(tmp_path / "a.mid", [(0, notes)], tempi=[(0, 500_000), (1.5, 1_000_000)])
    assert [note.offset_s for note in read_midi_melody(path).parts[0]] == pytest.approx(
        [0.5, 1.25, 2.25, 3.25]
    )


def test_drum_channel_has_no_melody(tmp_path):
    assert read_midi_melody(write_midi(tmp_path / "a.mid", [(9, DRUMS)])).parts == []


@pytest.mark.parametrize("byte_count", [0, 10, 60])
def test_truncated_file_is_rejected(tmp_path, byte_count):
    path = write_midi(tmp_path / "truncated.mid", [(0, MELODY)])
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(AudioError, match=r"truncated\.mid: cannot be read as MIDI"):
        read_midi_melody(path)


NOTES = bytes.fromhex("00 903c40 60 3c00 00 3e40 60 803e00")  # in running status
END = bytes.fromhex("00 ff2f00")


def build_chunk(name, data, size=None):
    return name + (len(data) if size is None else size).to_bytes(4) + data


def build_midi_file(*chunks, tracks=1, division="0060"):
    return build_chunk(b"MThd", bytes.fromhex(f"0001 {tracks:04x} {division}")) + b"".join(chunks)


def build_single_track_file(prefix_hex, **header):
    return build_midi_file(build_chunk(b"MTrk", bytes.fromhex(prefix_hex) + NOTES + END), **header)


NONSTANDARD_FILES = {
    "mode 255": build_single_track_file("00 ff5902 00ff"),
    "twenty sharps": build_single_track_file("00 ff5902 1400"),
    "short time signature": build_single_track_file("00 ff5802 0402"),
    "invalid SMPTE offset": build_single_track_file("00 ff5405 ffffffffff"),
    "empty tempo": build_single_track_file("00 ff5100"),
    "system messages": build_single_track_file("00 f003 ff01f7 00 f8 00 f20000 00 d040"),
    "SMPTE time": build_single_track_file("00 ff5103 0f4240", division="e808"),
    "unknown chunk": build_midi_file(
        build_chunk(b"XFIH", b"MTrk?"), build_chunk(b"MTrk", NOTES + END)
    ),
    "RIFF": b"RIFF\0\0\0\0RMIDdata\0\0\0\0" + build_single_track_file("") + b"LIST",
    "no end of track": build_midi_file(build_chunk(b"MTrk", NOTES)),
    "padded track": build_midi_file(build_chunk(b"MTrk", NOTES + END + bytes(3))),
    "wrong size": build_midi_file(
        build_chunk(b"MTrk", END, 99), build_chunk(b"MTrk", NOTES + END, 99), tracks=2
    ),
    "too many tracks declared": build_single_track_file("", tracks=2),
}


@pytest.mark.parametrize("name", NONSTANDARD_FILES)
def test_nonstandard_files_are_parsed(tmp_path, monkeypatch, name):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "a.mid").write_bytes(NONSTANDARD_FILES[name])
    np.testing.assert_allclose(read_midi_melody("~/a.mid").notes, [(0, 0.5, 60), (0.5, 1, 62)])


def test_random_corruption_is_parsed_or_raises_audio_error(tmp_path):
    original, rng = (
        np.frombuffer(NONSTANDARD_FILES["system messages"], np.uint8),
        np.random.default_rng(0),
    )
    rejected_count = 0
    for _ in range(300):
        corrupted = np.where(
            rng.random(len(original)) < 0.05, rng.integers(256, size=len(original)), original
        )
        (tmp_path / "a.mid").write_bytes(bytes(corrupted.tolist()))
        try:
            read_midi_melody(tmp_path / "a.mid")
        except AudioError as error:
            rejected_count += "a.mid" in str(error)
    assert 0 < rejected_count < 300
