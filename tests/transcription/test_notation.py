"""Score layout and export, verified with independent MusicXML, MIDI and PDF parsers."""

import io
import re
from dataclasses import replace
from itertools import pairwise
from xml.etree import ElementTree

import matplotlib.image
import mido
import music21
import numpy as np
import pypdf
import pytest
import typst
from helpers import create_steady_analysis, write_wav

import sepmelody
from sepmelody.cli import main
from sepmelody.dsp.pitch import midi_to_hz
from sepmelody.settings import ScoreSettings
from sepmelody.transcription.harmony.chords import Chord
from sepmelody.transcription.harmony.key import Key
from sepmelody.transcription.lyrics.words import Lyric
from sepmelody.transcription.notation.arrange import arrange_score
from sepmelody.transcription.notation.chord_symbols import ChordSymbol
from sepmelody.transcription.notation.engrave import (
    render_html,
    render_pages,
    render_pdf,
    render_svg,
)
from sepmelody.transcription.notation.midi import encode_midi
from sepmelody.transcription.notation.musicxml import format_musicxml
from sepmelody.transcription.notation.score import Score, build_bars
from sepmelody.transcription.rhythm.grid import Metre
from sepmelody.transcription.rhythm.quantization import QuantizedNote
from sepmelody.types import Melody, Note

MARKUP = '<b>&"#x_1 é'
SCORE_FILES = {"melody.csv", "notes.csv", "melody.mid", "score.musicxml", "score.svg"}


def create_score(notes, end_tick):
    bars = build_bars(notes, range(0, end_tick + 1, 96), Metre(4))
    return Score("Title", 100, Metre(4), Key(0), bars)


def create_random_score(seed, signature="4/4"):
    """Subdivide each beat at random, down to 32nds or, in simple time, into triplets."""
    rng, metre = np.random.default_rng(seed), Metre.from_string(signature)
    beat, bar = metre.beat_ticks, metre.bar_ticks
    steps = [3, 6, 12, 12, beat, *([] if metre.is_compound else [8, 8])]
    starts = range(0, 40 * beat, beat)
    ticks = [tick for start in starts for tick in range(start, start + beat, rng.choice(steps))]
    boundaries = [tick for tick in ticks if rng.random() < 0.5]
    notes = [
        QuantizedNote(start, end, int(rng.integers(50, 75)))
        for start, end in pairwise(boundaries)
        if rng.random() < 0.8
    ]
    bars = build_bars(notes, range(0, boundaries[-1] + 2 * bar, bar), metre)
    return Score("Title", 100, metre, Key(int(rng.integers(-7, 8)), seed % 2 == 0), bars), notes


def create_analysis():
    """Return five bars at 120 bpm, with a pickup and a tie."""
    intervals = [(1.5, 2), (2, 2.5), (2.5, 3), (3, 3.9), (4, 4.9), (6, 7), (7, 8.9)]
    notes = [Note(*interval, 60 + index) for index, interval in enumerate(intervals)]
    chords = [Chord(0, 3, "C:maj"), Chord(3, 4, "F#:hdim7"), Chord(4, 9, "Bb:maj/3")]
    return create_steady_analysis(notes, 10, chords)


def create_arrangement(**settings):
    """Arrange ``create_analysis()`` with two sections and three melismas."""
    analysis = create_analysis()
    lyrics = [Lyric("Ly", hyphen=True, starts_line=True, heading=MARKUP), None, Lyric("ing"), None]
    lyrics += [Lyric(MARKUP), Lyric("low", starts_line=True, heading="Chorus"), None]
    return arrange_score(analysis, analysis.grid, lyrics, ScoreSettings(artist=MARKUP, **settings))


def convert_to_music21(score):
    return music21.converter.parseData(format_musicxml(score), format="musicxml")


def parse_midi(data):
    """Return (time_s, message) pairs."""
    messages = list(mido.MidiFile(file=io.BytesIO(data), charset="utf-8"))
    return list(zip(np.cumsum([message.time for message in messages]), messages, strict=True))


@pytest.mark.parametrize(
    ("seed", "signature"), [*enumerate(["4/4", "4/4", "3/4", "2/4", "5/4", "6/8", "12/8"])]
)
def test_musicxml_round_trips_notes_in_complete_bars(seed, signature):
    score, notes = create_random_score(seed, signature)
    part = convert_to_music21(score).parts[0]
    for bar in part.getElementsByClass("Measure"):
        assert sum(round(n.quarterLength * 24) for n in bar.notesAndRests) == score.metre.bar_ticks
    parsed = []
    for note in part.flatten().notes:
        tick, length = round(note.offset * 24), round(note.quarterLength * 24)
        start = parsed.pop()[0] if note.tie and note.tie.type != "start" else tick
        parsed.append((start, tick + length, note.pitch.midi))
    assert parsed == [note[:3] for note in notes]


@pytest.mark.parametrize("name", ["C", "F#", "Gb", "Eb minor", "c#m", "Bb major"])
def test_diatonic_spelling_matches_music21(name):
    key = Key.from_string(name)
    reference = music21.key.KeySignature(key.fifths).asKey("minor" if key.minor else "major")
    for pitch in reference.pitches:
        assert key.spell_pitch(pitch.midi) == (pitch.step, pitch.alter, pitch.octave)


@pytest.mark.parametrize(
    ("boundaries", "note_types", "bracket_count"),
    [
        ([0, 8, 16, 24], ["eighth"] * 3, 1),
        ([0, 16, 32, 48], ["quarter"] * 3, 1),
        ([0, 16, 24], ["quarter", "eighth"], 1),
        ([0, 12, 16, 20, 24], ["eighth", "16th", "16th", "16th"], 1),
        ([24, 40, 56, 72], ["quarter", "eighth", "eighth", "quarter"], 2),  # split at mid-bar
    ],
)
def test_triplets_use_minimal_brackets(boundaries, note_types, bracket_count):
    score = create_score([QuantizedNote(start, end, 67) for start, end in pairwise(boundaries)], 96)
    assert [note.duration.type for note in convert_to_music21(score).flatten().notes] == note_types
    assert render_svg(score).count('class="tuplet"') == bracket_count


def test_offbeat_note_in_compound_time_has_one_tie():
    bar = build_bars([QuantizedNote(6, 36, 67)], [0, 72], Metre.from_string("6/8"))[0]
    assert [event.length for event in bar.events if event.midi] == [6, 24]


def test_musicxml_contains_lyrics_chords_headings_and_artist():
    score = convert_to_music21(create_arrangement(transpose=2).score)
    assert score.metadata.composer == MARKUP
    notes = score.flatten().getElementsByClass("Note")
    lyrics = [(lyric.text, lyric.syllabic) for note in notes for lyric in note.lyrics if lyric.text]
    assert lyrics == [("Ly", "begin"), ("ing", "end"), (MARKUP, "single"), ("low", "single")]
    assert [len(slur) for slur in score.recurse().getElementsByClass("Slur")] == [2, 2, 2]
    chords = score.flatten().getElementsByClass("ChordSymbol")
    assert [(chord.offset, [pitch.name for pitch in chord.pitches]) for chord in chords] == [
        (0, ["D", "F#", "A"]),
        (4, ["D", "F#", "A"]),  # restated at the start of a section
        (6, ["G#", "B", "D", "F#"]),
        (8, ["E", "G", "C"]),
        (12, ["E", "G", "C"]),
    ]
    marks = score.flatten().getElementsByClass("RehearsalMark")
    assert [(mark.offset, mark.content) for mark in marks] == [(4, MARKUP), (12, "Chorus")]


def test_midi_contains_timed_lyrics_chords_and_headings():
    score, downbeats, _ = create_arrangement()
    events = parse_midi(encode_midi(create_analysis().notes, score, downbeats))
    lyrics, markers, chords = (
        [(time_s.round(2), message.text) for time_s, message in events if message.type == name]
        for name in ("lyrics", "marker", "text")
    )
    assert lyrics == [(1.5, "Ly"), (2.5, "ing "), (4.0, f"{MARKUP} \r"), (6.0, "low \r")]
    assert markers == [(2.0, MARKUP), (6.0, "Chorus")]
    assert chords[2:4] == [(3.0, "F#m7♭5"), (4.0, "Bb/D")]


@pytest.mark.parametrize(
    ("harte_label", "lead_sheet_label", "transposed"),
    [
        ("F#:min7/b3", "F#m7/A", "Am7/C"),
        ("Bb:maj", "b♭", "Db"),
        ("C:sus4(b7)", "Csus(b7)", "Ebsus4(♭7)"),
        ("D:7/3", "D7 / F#", "F7/A"),
        ("N", "N.C.", "N.C."),
    ],
)
def test_chord_symbol_parses_both_syntaxes(harte_label, lead_sheet_label, transposed):
    symbol = ChordSymbol.from_label(harte_label)
    assert symbol == ChordSymbol.from_label(lead_sheet_label)
    assert str(symbol.transpose_by(3, Key(-3))) == transposed


@pytest.mark.parametrize(
    ("label", "printed", "pitches"),
    [
        ("A6/9", "A6/9", "A B C# E F#"),
        ("Am6/9/C", "Am6/9/C", "A B C E F#"),
        ("A:maj6/9", "A6/B", "A B C# E F#"),  # in Harte's syntax, the 9 is the bass
        ("C7sus4", "C7sus4", "C F G B-"),
        ("C:sus4(b7)", "Csus4(♭7)", "C F G B-"),
        ("C7♭9", "C7♭9", "C E G B- D-"),
        ("Cadd9", "Cadd9", "C D E G"),
        ("C13b9", "C13♭9", "C E G B- D- F A"),
        ("Cm7/b5", "Cm7/♭5", "C E- G- B-"),
        ("Cmaj13", "Cmaj13", "C D E F G A B"),
        ("Caug7", "Caug7", "C E G# B-"),
        ("C7+", "C7+", "C E G# B-"),
        ("CmM9", "CmM9", "C D E- G B"),
        ("Comit3", "Comit3", "C G"),
        ("C:maj(7)", "C(maj7)", "C E G B"),
        ("C:min7(*5,11)", "Cm7(*5,11)", "C E- F B-"),
        ("C:(1,b3,5,b7)", "C(1,♭3,5,♭7)", "C E- G B-"),
    ],
)
def test_chord_extensions_are_exported_as_degrees_and_printed_once(label, printed, pitches):
    analysis = replace(create_analysis(), chords=[Chord(0, 9, label)])
    score = arrange_score(analysis, analysis.grid, [], ScoreSettings()).score
    chord = convert_to_music21(score).flatten().getElementsByClass("ChordSymbol")[0]
    assert {pitch.name for pitch in chord.pitches} == set(pitches.split())
    element = ElementTree.fromstring(render_svg(score)).find(".//*[@class='harm']")
    assert "".join(element.itertext()) == printed


def test_swing_is_notated_as_marked_straight_eighths():
    onsets = [beat / 2 + delay_s for beat in range(16) for delay_s in (0, 0.33)]
    notes = [Note(onset_s, onset_s + 0.15, 60) for onset_s in onsets]
    analysis = replace(create_analysis(), notes=notes, chords=[])
    score = arrange_score(analysis, analysis.grid, [], ScoreSettings()).score
    assert {note.quarterLength for note in convert_to_music21(score).flatten().notes} == {0.5}
    assert "Swing" in render_svg(score)
    assert "<swing>" in format_musicxml(score)
    assert "Swing" not in format_musicxml(create_arrangement().score)


@pytest.mark.parametrize(
    ("modulated_pitches", "settings", "expected"),
    [
        ([66, 61], {}, [(0, 0), (16, 2)]),
        ([66, 61], {"transpose": -2}, [(0, -2), (16, 0)]),
        ([66, 61], {"key": "C"}, [(0, 0)]),
        ([62, 69], {}, [(0, 0)]),  # a key change would save no accidental
    ],
)
def test_modulation_changes_key_signature(modulated_pitches, settings, expected):
    pitches = [60, 65] * 8 + modulated_pitches * 8
    notes = [Note(beat / 2, beat / 2 + 0.45, midi) for beat, midi in enumerate(pitches)]
    analysis = replace(create_steady_analysis(notes, 16), key_segments=[(0, Key(0)), (8.1, Key(2))])
    score = arrange_score(analysis, analysis.grid, [], ScoreSettings(**settings)).score
    signatures = convert_to_music21(score).flatten().getElementsByClass("KeySignature")
    assert [(signature.offset, signature.sharps) for signature in signatures] == expected
    assert ("<accidental>" in format_musicxml(score)) == ("key" in settings)


def test_every_printed_note_has_cue():
    score, _, cues = create_arrangement()
    elements = ElementTree.fromstring(render_svg(score)).iterfind(".//*[@class='note']")
    assert [element.get("id") for element in elements] == [cue.id for cue in cues]
    assert [cue.onset_s for cue in cues] == [1.5, 2, 2.5, 3, 4, 6, 7, 8]  # the last ends a tie


def test_user_text_is_escaped_in_svg_html_and_pdf():
    score = create_arrangement(title=MARKUP).score
    assert "".join(ElementTree.fromstring(render_svg(score)).itertext()).count(MARKUP) == 4
    pages = render_pages(score, "a4")
    assert "<b>" not in render_html(pages, MARKUP, "a4")
    pdf = pypdf.PdfReader(io.BytesIO(render_pdf(pages, MARKUP, MARKUP, "a4")))
    assert pdf.metadata.title == MARKUP
    assert "#x" in pdf.pages[0].extract_text()


def test_pdf_has_expected_page_count_and_size():
    notes = [QuantizedNote(tick, tick + 12, 67) for tick in range(0, 9600, 12)]
    pages = render_pages(create_score(notes, 9600), "letter")
    pdf_pages = pypdf.PdfReader(io.BytesIO(render_pdf(pages, "Title", "", "letter"))).pages
    assert len(pdf_pages) == len(pages) > 1
    assert list(pdf_pages[-1].mediabox) == pytest.approx([0, 0, 612, 792], abs=0.1)


def test_tempo_mark_renders_without_fonts():
    def count_dark_pixels(svg):
        source = b"#set page(width: auto, height: auto)\n#image(bytes(sys.inputs.svg))"
        png = typst.compile(source, format="png", sys_inputs={"svg": svg}, font_paths=no_fonts)
        return (matplotlib.image.imread(io.BytesIO(png))[..., 0] < 0.5).sum()

    no_fonts = typst.Fonts(include_system_fonts=False, include_embedded_fonts=False)
    svg = render_svg(create_arrangement().score)
    without_glyph = re.sub('<g class="tempoNote".*?</g>', "", svg)
    assert count_dark_pixels(svg) > count_dark_pixels(without_glyph) + 30
    assert not re.search("[\ue000-\uf8ff]", svg)
    assert "♭" in svg


def test_leading_multiple_rest_keeps_tempo_mark_and_one_clef():
    svg = render_svg(create_score([QuantizedNote(768, 864, 67)], 1152))
    assert [svg.count(f'class="{name}"') for name in ("tempo", "clef", "multiRest")] == [1, 1, 1]


def test_midi_keeps_unquantized_times_and_bends_only_detuned_notes():
    notes, times = [Note(0.5, 1.0, 60), Note(1.25, 2.0, 62)], np.arange(0, 2.5, 0.02)
    melody = Melody.from_f0(times, midi_to_hz(np.where(times < 1.1, 60.0, 62.5)))
    score, _ = create_random_score(0)
    events = parse_midi(encode_midi(notes, score, np.zeros(1), bends=(melody, 0.0)))
    note_times = [time_s for time_s, message in events if message.type.startswith("note")]
    assert note_times == pytest.approx([0.5, 1.0, 1.25, 2.0], abs=1e-3)
    bends = [(round(time_s, 2), m.pitch) for time_s, m in events if m.type == "pitchwheel"]
    assert bends == [(1.26, 2048), (2.0, 0)]


def test_transcribe_command_keeps_stems_and_continues_after_invalid_input(tmp_path, song, capsys):
    input_directory, output_root = tmp_path / "songs", tmp_path / "out"
    write_wav(input_directory / "song.wav", song.mixture.numpy())
    write_wav(input_directory / "silence.wav", np.zeros((1, 16_000)))
    (input_directory / "corrupt.mp3").write_text("not audio")
    assert main(["separate", str(input_directory / "song.wav"), "-o", str(output_root)]) == 0
    assert main(["transcribe", str(input_directory), "-o", str(output_root), "--paper", "A4"]) == 1
    captured = capsys.readouterr()
    assert "corrupt.mp3" in captured.err
    assert "no singing found" in captured.out
    names = {path.name for path in (output_root / "song").iterdir()}
    assert names > {*SCORE_FILES, "vocals.wav", "score-a4.html", "score-a4.pdf"}
    silence = output_root / "silence"
    assert len((silence / "notes.csv").read_text().splitlines()) == 1
    assert not music21.converter.parse(silence / "score.musicxml").flatten().notes
    assert not any(message.type == "note_on" for message in mido.MidiFile(silence / "melody.mid"))


def test_notebook_html_contains_score_piano_roll_and_two_players(song):
    html = sepmelody.transcribe(song.mixture)._repr_html_()
    assert [html.count(text) for text in ("image/svg+xml", "image/png", "<audio")] == [1, 1, 2]


@pytest.mark.parametrize("command", [["transcribe"], ["separate", "--plot"]], ids=str)
def test_parallel_songs_get_separate_directories(tmp_path, song, monkeypatch, command):
    monkeypatch.setattr("sepmelody.pipeline.pipeline.choose_worker_count", lambda *_: 3)
    for index in range(4):
        write_wav(tmp_path / "songs" / str(index) / "a.wav", song.mixture.numpy()[:, -40_000:])
    assert main([*command, str(tmp_path / "songs"), "-o", str(tmp_path / "out")]) == 0
    directories = sorted((tmp_path / "out").iterdir())
    assert [directory.name for directory in directories] == ["a", "a (1)", "a (2)", "a (3)"]
    assert len({(directory / "melody.csv").read_bytes() for directory in directories}) == 1
