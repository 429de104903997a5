"""Loading, editing and engraving a saved transcription, without audio."""

import codecs
import json
import shutil
from dataclasses import replace
from pathlib import Path

import mido
import music21
import numpy as np
import pytest
from helpers import create_steady_analysis, run_python

import sepmelody
from sepmelody.cli import main
from sepmelody.errors import AnnotationError, FormatError, SettingsError
from sepmelody.settings import ScoreSettings
from sepmelody.transcription.harmony.chords import Chord
from sepmelody.transcription.result import Transcription
from sepmelody.types import Note

PITCHES = [60, 62, 64, 65, 67, 69, 71, 72]
NOTES = [Note(2 + index / 2, 2.4 + index / 2, midi) for index, midi in enumerate(PITCHES)]
CHORDS = [Chord(0, 4, "C:maj"), Chord(4, 8, "G:7")]
SECOND_ROW = "2.5,2.9,62.20,62,297.08"


def create_transcription():
    return Transcription(create_steady_analysis(NOTES, 8, CHORDS), ScoreSettings())


@pytest.fixture
def directory(tmp_path):
    create_transcription().save(tmp_path / "song")
    return tmp_path / "song"


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def parse_score(directory):
    """Return the notes and chord symbols of ``score.musicxml``, with offsets in quarter notes."""
    score = music21.converter.parse(directory / "score.musicxml", forceSource=True).flatten()
    notes = [n for n in score.getElementsByClass("Note") if not n.tie or n.tie.type == "start"]
    chords = score.getElementsByClass("ChordSymbol")
    return [(n.offset, n.pitch.midi) for n in notes], [(c.offset, c.figure) for c in chords]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_engrave_is_idempotent(directory):
    original = read_files(directory)
    sepmelody.engrave(directory)
    assert read_files(directory) == original


def test_edits_are_engraved_and_persist_across_corrections(directory):
    replace_text(directory / "notes.csv", SECOND_ROW, "2.5,2.9,61,62,297.08")
    replace_text(directory / "chords.lab", "G:7", "Am")
    edited = {name: (directory / name).read_bytes() for name in ("notes.csv", "chords.lab")}
    assert main(["engrave", str(directory), "--transpose=2", "--paper=a4", "--clef=bass"]) == 0
    sepmelody.load_transcription(directory).corrected(title="New").save(directory, paper="a4")
    assert main(["engrave", str(directory / "notes.csv"), "--key", "A minor"]) == 0
    assert edited.items() < read_files(directory).items()
    assert (directory / "score-a4.pdf").exists()
    notes, chords = parse_score(directory)
    midi_pitches = [m.note for m in mido.MidiFile(directory / "melody.mid") if m.type == "note_on"]
    assert [midi for _, midi in notes] == midi_pitches == [62, 63, 66, 67, 69, 71, 73, 74]
    assert chords == [(0, "D"), (8, "Bm")]
    score = sepmelody.load_transcription(directory).score
    assert (score.title, score.artist, score.clef) == ("New", "Band", "bass")
    assert str(score.key) == "B minor"

    create_transcription().save(directory)  # a new transcription backs up the edited files
    assert read_files(directory / "kept") == edited


def test_corrected_validates_and_sorts_notes_and_chords(directory):
    loaded = sepmelody.load_transcription(directory)
    loaded.corrected(notes=[(3, 4, 62.2), (2, 3.5, 60)], chords=CHORDS[:0:-1]).save(directory)
    reloaded = sepmelody.load_transcription(directory)
    assert reloaded.notes == [Note(2, 3, 60), Note(3, 4, 62)]
    assert reloaded.chords == CHORDS[1:]
    with pytest.raises(AnnotationError, match="Two notes start at 2 s"):
        loaded.corrected(notes=[(2, 3, 60), (2, 4, 62)])
    with pytest.raises(AnnotationError, match="Invalid chord at 4 s: expected start <= end"):
        loaded.corrected(chords=[(4, 3, "C")])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("2.5,2.9,62.20,63,297.08", [Note(2.5, 2.9, 63)]),
        ("2.5,2.9,63.2,62,297.08", [Note(2.5, 2.9, 63)]),
        ("2.5,2.9,62.20,eb4,297.08", [Note(2.5, 2.9, 63)]),
        ("2.5,2.9,62.20,B,297.08", [Note(2.5, 2.9, 59)]),
        ("2.5,2.9,63", [Note(2.5, 2.9, 63)]),
        ("0:02.5,3.7,,C♯4,", [Note(2.5, 3, 61)]),  # truncated at the next onset
        (f"2.75,2.9,62.20,64,297.08\n{SECOND_ROW}", [Note(2.5, 2.75, 62), Note(2.75, 2.9, 64)]),
        ("2.5,2.9,62.20,A♮3,297.08", [Note(2.5, 2.9, 57)]),
        ("2.5,2.9,62.20,B flat 3,297.08", [Note(2.5, 2.9, 58)]),
        ("2.5,2.9,62.20,bb3,297.08", [Note(2.5, 2.9, 58)]),
        ("2.5,2.9,62.20,Cb4,297.08", [Note(2.5, 2.9, 59)]),
        (",,,,", []),
    ],
)
def test_edited_note_row_is_parsed(directory, row, expected):
    replace_text(directory / "notes.csv", SECOND_ROW, row)
    assert sepmelody.load_transcription(directory).notes == [NOTES[0], *expected, *NOTES[2:]]


@pytest.mark.parametrize(
    ("name", "transpose", "expected"),
    [("C4", 0, "C4"), ("Bb3", 0, "B-3"), ("Bb3", 2, "C4"), ("F##4", 0, "F##4"), ("60", 0, "B#3")],
)
def test_typed_pitch_name_keeps_its_spelling(directory, tmp_path, name, transpose, expected):
    replace_text(directory / "notes.csv", "62.20,62", f"62.20,{name}")
    sepmelody.engrave(directory, key="E", transpose=transpose).save(tmp_path / "copy")
    sepmelody.engrave(tmp_path / "copy")
    for path in (directory, tmp_path / "copy"):
        score = music21.converter.parse(path / "score.musicxml", forceSource=True).flatten()
        assert score.getElementsByClass("Note")[1].nameWithOctave == expected


@pytest.mark.parametrize("title", ["Note #", "note length", "MIDI velocity", "pitch (Hz)"])
@pytest.mark.parametrize("deleted_title", ["midi", "note", "sung_hz"])
def test_added_column_does_not_replace_pitches(directory, title, deleted_title):
    rows = [line.split(",") for line in (directory / "notes.csv").read_text().splitlines()]
    column = rows[0].index(deleted_title)
    lines = [
        ",".join([str(40 + index) if index else title, *row[:column], *row[column + 1 :]])
        for index, row in enumerate(rows)
    ]
    (directory / "notes.csv").write_text("\n".join(lines))
    assert sepmelody.load_transcription(directory).notes == NOTES


@pytest.mark.parametrize("decimals", [0, 1, 2])
@pytest.mark.parametrize("columns", [[0, 1, 2, 3, 4], [0, 1, 2]], ids=["all", "no note column"])
def test_intonation_beyond_half_semitone_is_not_an_edit(tmp_path, decimals, columns):
    analysis = replace(create_transcription().analysis, measured_midi=np.add(PITCHES, 1.26))
    Transcription(analysis, ScoreSettings()).save(tmp_path)
    header, *rows = (row.split(",") for row in (tmp_path / "notes.csv").read_text().splitlines())
    for row in rows:
        row[2] = f"{float(row[2]):.{decimals}f}"
    rows[0][2] = "50"
    lines = [",".join(row[column] for column in columns) for row in [header, *rows]]
    (tmp_path / "notes.csv").write_text("\n".join(lines))
    assert [note.midi for note in sepmelody.load_transcription(tmp_path).notes] == [
        50,
        *PITCHES[1:],
    ]


def test_finest_omits_notes_from_score_only(tmp_path, caplog):
    notes = [Note(2 + index / 12, 2.07 + index / 12, 60 + index % 5) for index in range(24)]
    Transcription(create_steady_analysis(notes, 8), ScoreSettings(finest=8)).save(tmp_path)
    assert len(parse_score(tmp_path)[0]) <= 9
    assert "finest=8 omits" in caplog.text
    assert sum(m.type == "note_on" for m in mido.MidiFile(tmp_path / "melody.mid")) == 24
    for finest in (32, None):
        assert len(sepmelody.engrave(tmp_path, finest=finest).notes) == 24
        assert [midi for _, midi in parse_score(tmp_path)[0]] == [note.midi for note in notes]


@pytest.mark.parametrize(
    "convert_text",
    [
        lambda text: "\ufeff" + text.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        lambda text: "My song\n\n" + text.upper().replace(",", "\t"),
        lambda text: text.partition("\n")[2],
        lambda text: "\n".join(",".join(row.split(",")[::-1]) for row in text.split()),
    ],
    ids=["decimal comma", "title row", "no header", "columns reversed"],
)
def test_notes_csv_dialects_are_parsed(directory, convert_text):
    path = directory / "notes.csv"
    path.write_bytes(convert_text(path.read_text()).encode())
    assert sepmelody.load_transcription(directory).notes == NOTES


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("notes.csv", "2.5,2.9", "2.5,2.4", "line 3: .* onset < offset, got 2.5 and 2.4 s"),
        ("notes.csv", "2.5,2.9", "2500,2900", "line 3: .* the song lasts 8.0 s"),
        ("notes.csv", "2.5,2.9", "2,2.9", "line 3: line 2 also starts at 2 s"),
        ("notes.csv", "62.20,62", ",", "line 3: the pitch must be a name"),
        ("notes.csv", "62.20,62", "62.20,H4", "line 3: column 4 .*'H4'"),
        ("chords.lab", "G:7", "Gee", "line 2: 'Gee' is not a chord"),
    ],
)
def test_invalid_row_is_reported_and_no_file_changes(directory, name, old, new, message):
    replace_text(directory / name, old, new)
    original = read_files(directory)
    with pytest.raises(AnnotationError, match=f"{name}, {message}"):
        sepmelody.engrave(directory)
    assert read_files(directory) == original


def test_deleting_edited_file_restores_original(directory):
    original = read_files(directory)
    replace_text(directory / "notes.csv", SECOND_ROW, "")
    (directory / "chords.lab").write_text("")
    assert not sepmelody.engrave(directory).chords
    for name in ("notes.csv", "chords.lab"):
        (directory / name).unlink()
    sepmelody.engrave(directory)
    assert read_files(directory) == original


@pytest.mark.parametrize(
    ("settings", "beat_period_s", "downbeats"),
    [
        ({"first_downbeat": 0.56}, 0.5, [0.5, 2.5, 4.5]),
        ({"first_downbeat": 0.25}, 0.5, [0.25, 2.25, 4.25]),  # tracked half a beat out of phase
        ({"first_downbeat": 3}, 0.5, [1, 3, 5]),  # earlier notes form a pickup
        ({"tempo": 240}, 0.25, [0, 1, 2]),
        ({"tempo": 62, "first_downbeat": 2}, 1, [2, 6]),
        ({"tempo": 100, "first_downbeat": 1.1}, 0.6, [1.1, 3.5, 5.9]),
        ({"metre": "3/4", "first_downbeat": 0.5}, 0.5, [0.5, 2, 3.5]),
        ({"metre": "2/4"}, 0.5, [0, 1, 2]),
        ({"metre": "6/8", "tempo": 80, "first_downbeat": 2}, 0.75, [2, 3.5, 5]),
    ],
)
def test_settings_move_barlines_but_not_onsets(settings, beat_period_s, downbeats):
    result = create_transcription().corrected(**settings)
    assert np.diff(result.beats) == pytest.approx(beat_period_s)
    assert result.downbeats[:3] == pytest.approx(downbeats)
    assert {note.onset_s for note in NOTES} <= {cue.onset_s for cue in result.cues}


def test_change_to_compound_metre_aligns_barlines_with_long_notes():
    pattern = [(0, 0.5), (0.5, 0.75), (0.75, 1), (1, 1.25), (1.25, 1.5)]
    notes = [
        Note(1.5 * bar + on, 1.5 * bar + off, 60) for bar in range(1, 7) for on, off in pattern
    ]
    result = Transcription(create_steady_analysis(notes, 12), ScoreSettings(metre="6/8"))
    assert result.score.tempo == pytest.approx(80)
    assert [event.length for event in result.score.bars[2].events] == [24, 12, 12, 12, 12]


def test_double_tempo_preserves_irregular_bar():
    analysis = create_transcription().analysis
    grid = analysis.grid._replace(bar_starts=np.array([0, 4, 8, 11, 15, 19, 23]))
    result = Transcription(replace(analysis, grid=grid), ScoreSettings(tempo=240))
    assert result.downbeats[:6] == pytest.approx([0, 1, 2, 3, 3.5, 4.5])


def test_engrave_command_does_not_import_torch(directory):
    program = (
        "import sys; from sepmelody.cli import main; "
        "assert main(['engrave', *sys.argv[1:]]) == 0; "
        "print({'torch', 'numba', 'scipy', 'matplotlib', 'av'} & set(sys.modules))"
    )
    options = ["--first-downbeat=0:01", "--metre=6/8", "--bends"]
    process = run_python("-c", program, directory, *options)
    assert process.stdout.endswith("set()\n"), process


def test_engrave_command_continues_after_invalid_directory(directory, tmp_path, capsys):
    assert main(["engrave", str(tmp_path), str(directory), "--title=Next"]) == 1
    assert f"{tmp_path}: has no analysis.json" in capsys.readouterr().err
    assert "Next" in (directory / "score.svg").read_text()


def test_engrave_rejects_first_downbeat_after_end(directory):
    with pytest.raises(SettingsError, match=r"lasts 8\.0 s"):
        sepmelody.engrave(directory, first_downbeat=60)


def test_engrave_rejects_newer_or_corrupt_analysis_file(directory):
    fields = json.loads((directory / "analysis.json").read_text())
    for text, message in ((json.dumps(fields | {"format": 99}), "newer"), ("{", "cannot be read")):
        (directory / "analysis.json").write_text(text)
        with pytest.raises(FormatError, match=message):
            sepmelody.engrave(directory)


def test_engrave_converts_directory_without_analysis_file(tmp_path):
    """Release 68b2e70 wrote the two fixture files, at 104 bpm and with ``--transpose 2``."""
    directory = shutil.copytree(Path(__file__).with_name("written_by_0_1_0"), tmp_path / "march")
    rows = np.loadtxt(directory / "notes.csv", delimiter=",", skiprows=1)
    notes = [Note(onset_s, offset_s, int(midi)) for onset_s, offset_s, _, midi, _ in rows]
    analysis = create_steady_analysis(notes, 24)
    analysis = replace(analysis, grid=analysis.grid._replace(tempo=104))
    Transcription(analysis, ScoreSettings(transpose=2)).save(tmp_path / "new")
    for name in ("melody.mid", "melody.csv"):  # these formats have not changed
        shutil.copy(tmp_path / "new" / name, directory)
    (directory / ".sepmelody-v1-0").touch()
    old_notes, old_score = parse_score(directory)[0], (directory / "score.musicxml").read_bytes()
    replace_text(directory / "notes.csv", f",{notes[0].midi},", ",50,")
    result = sepmelody.engrave(directory, clef="bass")
    assert (str(result.score.key), round(result.score.tempo)) == ("E major", 104)
    expected = [(offset, 52 if midi == old_notes[0][1] else midi) for offset, midi in old_notes]
    assert parse_score(directory)[0] == expected
    assert (directory / "kept" / "score.musicxml").read_bytes() == old_score
    assert not (directory / "kept" / "notes.csv").exists()


def test_engrave_reproduces_files_from_stored_analysis_format_1(tmp_path):
    """Release ab5db14 wrote the fixture, with lyrics, chords, a key change and pitch bends."""
    fixture = Path(__file__).with_name("analysis_format_1")
    shutil.copy(fixture / "analysis.json", tmp_path)
    sepmelody.engrave(tmp_path)
    expected = read_files(fixture)
    del expected["analysis.json"]
    old_notes = np.loadtxt(expected.pop("notes.csv").splitlines(), delimiter=",", skiprows=1)
    notes = np.loadtxt(tmp_path / "notes.csv", delimiter=",", skiprows=1)
    np.testing.assert_array_equal(np.delete(notes, 2, 1), np.delete(old_notes, 2, 1))  # but `midi`
    expected["words.csv"] = codecs.BOM_UTF8 + expected["words.csv"]
    assert {name: (tmp_path / name).read_bytes() for name in expected} == expected
    assert sepmelody.load_transcription(tmp_path).settings.finest is None
