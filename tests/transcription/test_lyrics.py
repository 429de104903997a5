"""Lyrics parsing, syllabification, forced alignment and export."""

import codecs
import csv
import itertools
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import soxr
import torch
from helpers import create_steady_analysis, generate_tone, run_python, write_wav
from music21 import converter
lazy import transformers

import sepmelody
from sepmelody.cli import main
from sepmelody.datasets.ultrastar import read_chart
from sepmelody.errors import AnnotationError, SettingsError
from sepmelody.metrics.transcription import compute_word_accuracy
from sepmelody.settings import ScoreSettings
from sepmelody.transcription.lyrics.acoustic import (
    FRAME_RATE,
    INACTIVE_LOG_PROB,
    EmissionExtractor,
    Emissions,
)
from sepmelody.transcription.lyrics.aligner import create_aligner, describe_mismatches
from sepmelody.transcription.lyrics.alignment import (
    State,
    TokenizedLyrics,
    align_lyrics,
    find_best_path,
)
from sepmelody.transcription.lyrics.syllables import TextNormalizer
from sepmelody.transcription.lyrics.text import parse_lyrics, read_lyrics
from sepmelody.transcription.lyrics.words import Syllable, Word, assign_lyrics, match_notes
from sepmelody.transcription.result import Transcription
from sepmelody.types import Audio, Melody, Note, Segment

ALPHABET = "abcdefghijklmnopqrstuvwxyz'"
NORMALIZER = TextNormalizer(ALPHABET, "en")
CPU = torch.device("cpu")
VERSE, CHORUS, OTHER = "over the quiet hills", "bring my jumping fox", "zebra walks by candle"


def format_lines(lines):
    """Prefix a line with its heading and a colon, and suffix an optional line with "?"."""
    return " / ".join(
        f"{line.heading}:" * bool(line.heading) + " ".join(line.words) + "?" * line.optional
        for line in lines
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b\nc\nd\n\n\n e\tf \n", "a b / c / d / e f"),
        ("Title\nby Band\n\na\n", "Title? / by Band? / a"),
        ("Title\n=====\n[Verse 1]\na\n", "Title? / Verse 1:a"),
        ("[Chorus]\na\nb\n[Verse]\nc\n[chorus]\n", "Chorus:a / b / Verse:c / chorus:a / b"),
        ("[Chorus]\na\n\nb\n\n[Chorus]\n\nc", "Chorus:a / b / Chorus:a? / b? / c"),
        ("[Chorus: Ann]\na\n[Chorus]\nb\n[Chorus 3]", "Chorus: Ann:a / Chorus:b / Chorus 3:b"),
        ("CHORUS:\na\n(Repeat chorus x2)\n", "CHORUS:a / chorus:a / chorus:a"),
        ("## Bridge\na\n**Refrain**\nb\nOutro: c", "Bridge:a / Refrain:b / Outro:c"),
        ("[Intro]\n[Hook x2]\na\nb\n[Solo]", "Hook:a / b / Hook:a / b"),
        ("[Verse 1]\na\n[Verse 2]\n", "Verse 1:a"),
        ("a (x3)\nb 2x\nmy 4 x 4", "a / a / a / b / b / my 4 x 4"),
        ("a\nb\n[x2]", "a / b / a / b"),
        ("G  D/F#  Em7\nA bridge [Am]to\u200b cross\nA\n", "A bridge to cross / A"),
        ("[ti:Song]\n[00:01.50]a\n[00:03.00]\n[00:04.00] b", "a / b"),
        ("[ar:Jonathan Coulton]\n[00:01.50]<00:01.50>a <00:02.00>b", "a b"),
        ("[00:01.00][00:09.00]a\n[00:05.00]b\n", "a / b / a"),
        ("1\n00:00:01,000 --> 00:00:02,000\n<i>a</i>\nb\n\n2\n0:03,0 --> 0:04,0\n7", "a / b / 7"),
        ("WEBVTT\n\nNOTE x\n\n00:01.000 --> 00:02.000 align:start\n♪ a &amp; b ♪", "a & b"),
        ("0:01 a\n0:05 b\n(0:09) c", "a / b / c"),
        ("5:15 train\nb\nc", "5:15 train / b / c"),
        ("Verse 1 (John)\na\nChorus - all:\nb", "Verse 1 (John):a / Chorus - all:b"),
        (
            "Intro (spoken)\na\nChorus (all)\nb\nChorus",
            "Intro (spoken):a / Chorus (all):b / Chorus:b",
        ),
        ("Capo 2\n| G | C | % | (x2)\na\ne|--3---|\nCadd9 - F#m7b5 N.C.\nG C\nb", "a / b"),
        ("Intro: G D/F#\nVerse\nDo Do Go\n\nSolo\nb", "Verse:Do Do Go / Solo:b"),
    ],
)
def test_parse_lyrics_handles_headings_repeats_and_chords(text, expected):
    assert format_lines(parse_lyrics(text)) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "I\u2019m at the café \u2013 “naïve”…\nAnd you are on your way\n",
        "À l'été, ça déçoit où Noël",
    ],
)
def test_read_lyrics_detects_encoding(tmp_path, encoding, text):
    (tmp_path / "a.txt").write_text(text, encoding, newline="\r\n")
    assert read_lyrics(tmp_path / "a.txt") == parse_lyrics(text)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"", "no words"),
        (b"[Chorus]\n...\n", "no words"),
        (b"{\\rtf1 la la}", "not plain text"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00\xff\xe1", "not plain text"),
        (b"#BPM:120\n: 0 1 0 la\n", "UltraStar"),
        (b"la\n" + b"x9\n" * 50, "20,000 words"),
        (b"la " * 400_000, "1 MiB"),
        ("привет мир".encode("cp1251"), "not plain text"),
    ],
    ids=range(9),
)
def test_invalid_lyrics_file_fails_before_any_output(tmp_path, caplog, data, cause):
    song, lyrics = write_wav(tmp_path / "a.wav", generate_tone(1)), tmp_path / "words.txt"
    if data is not None:
        lyrics.write_bytes(data)
    assert main(["transcribe", str(song), "-o", str(tmp_path / "out"), f"--lyrics={lyrics}"]) == 1
    assert f"{lyrics}: " in caplog.text
    assert cause in caplog.text
    assert not (tmp_path / "out").exists()


def test_missing_extra_is_reported(monkeypatch):
    monkeypatch.setattr("sepmelody.transcription.lyrics.aligner.find_spec", lambda name: None)
    with pytest.raises(SettingsError, match=r"sepmelody\[lyrics\]"):
        sepmelody.transcribe("missing.wav", lyrics="la\n")


@pytest.mark.parametrize(
    "word",
    "o-ver a-way fire smiled lit-tle ta-bles want-ed wi-shes sing-ing run-ning be-ing qui-et "
    "na-tion Some-thing's lone-ly ev-ery-one did-n't you're tongue eyes may-be lov-in\u2019 "
    "ca-fé (heav-en!) M-T-V? при-вет 你-好".split(),
)
def test_tokenize_word_splits_syllables(word):
    syllables = NORMALIZER.tokenize_word(word.replace("-", ""))
    assert [syllable.text for syllable in syllables] == word.split("-")


@pytest.mark.parametrize(
    ("word", "language", "letters"),
    [
        ("18,", "en", "eigh teen"),
        ("21st", "en", "twen ty first"),
        ("1999", "en", "nine teen nine ty nine"),
        ("1,000", "en", "one thou sand"),
        ("“Don\u2019t", "en", "don't"),
        ("oh-oh...yeah", "en", "oh oh yeah"),
        ("&", "en", "and"),
        ("—", "en", ""),
        ("Straße", "de", "stra sse"),
        ("7", "de", "sie ben"),
        ("amore", None, "a mo re"),
    ],
)
def test_tokenize_word_normalizes_to_spoken_form(word, language, letters):
    syllables = TextNormalizer(ALPHABET, language).tokenize_word(word)
    assert [syllable.letters for syllable in syllables] == letters.split()


@pytest.mark.parametrize("seed", range(5))
def test_best_path_is_optimal_ctc_alignment(seed):
    rng = np.random.default_rng(seed)
    scores, targets = np.log(rng.dirichlet(np.ones(4), 200)), rng.integers(1, 4, 30)
    columns = np.insert(np.zeros(31, int), range(1, 31), targets)
    can_skip_blank = (columns > 0) & (columns != np.roll(columns, 2)) & (np.arange(61) > 1)
    scores[-1, 1:] = -1e3  # find_best_path always ends in the final blank
    tokens = columns[find_best_path(scores, list(map(State, columns, can_skip_blank, strict=True)))]
    assert [token for token, _ in itertools.groupby(tokens) if token] == targets.tolist()
    # At a temperature near 0, the CTC log-likelihood converges to the score of the best path.
    temperature = 1e-9
    inputs = torch.tensor(scores / temperature), torch.tensor(targets), (200,), (30,)
    expected = -temperature * torch.nn.functional.ctc_loss(*inputs, reduction="sum").item()
    assert scores[range(200), tokens].sum() == pytest.approx(expected, abs=1e-6)


def align_synthetic(text, sung_lines):
    """Align ``text`` with ideal emissions of ``sung_lines``, at 10 letters/s and 4 s per line."""
    lines = parse_lyrics(text)
    syllables = [list(map(NORMALIZER.tokenize_word, line.words)) for line in lines]
    lyrics = TokenizedLyrics(lines, syllables)
    transcript = "".join(f"   {line:<37}" for line in sung_lines)
    tokens = np.array([*"".join(f"{letter}____" for letter in transcript)])
    *letters, blank, space = (np.where(tokens == c, 0, -9.0) for c in (*lyrics.letters, "_", " "))
    best_letter = np.where(np.char.isalpha(tokens), 0, -9.0)
    frames = np.arange(len(tokens))
    voiced = [3 <= index % 40 < 3 + len(sung_lines[index // 40]) for index in frames // 5]
    melody = Melody.from_f0(frames / FRAME_RATE, 220.0 * np.array(voiced))
    emissions = Emissions(np.column_stack(letters), blank, space, best_letter)
    words = align_lyrics(lyrics, emissions, melody)
    return words, list(describe_mismatches(lines, words, melody))


def get_sung_line_indices(words):
    lines = itertools.groupby(words, lambda word: word.line)
    return [int(first.onset_s // 4) if first.syllables else None for _, (first, *_) in lines]


def test_alignment_returns_every_token_with_vowel_onsets():
    words, warnings = align_synthetic("Over — the quiet HILLS!\n", [VERSE])
    assert [word.text for word in words] == ["Over", "—", "the", "quiet", "HILLS!"]
    assert not warnings
    onsets = [syllable.onset_s for word in words for syllable in word.syllables]
    assert onsets == pytest.approx([0.3, 0.5, 1.0, 1.4, 1.5, 1.9], abs=0.06)
    assert words[1].onset_s == words[1].offset_s
    assert words[-1].offset_s == pytest.approx(2.3)


@pytest.mark.parametrize(
    ("text", "sung_lines", "expected", "pattern"),
    [
        (f"{VERSE}\n{OTHER}\n{CHORUS}", [VERSE, CHORUS], [0, None, 1], "line 2 .*not found"),
        (f"{VERSE}\n{CHORUS}", [VERSE, *[OTHER] * 3, CHORUS], [0, 4], "0:04 to 0:14 has no text"),
        (f"{OTHER}\n\n{VERSE}\n{CHORUS}", [VERSE, CHORUS], [0, 1], "line 1 .*title"),
        (f"{OTHER}\n\n{VERSE}", [OTHER, VERSE], [0, 1], None),
        (f"[Hook]\n{CHORUS}\n\n{VERSE}\n[Hook]", [CHORUS, VERSE, CHORUS], [0, 1, 2], None),
        (f"[Hook]\n{CHORUS}\n[Hook]\n\n{CHORUS}", [CHORUS, CHORUS], [0, 1], None),
        (f"{VERSE}\n{CHORUS}", ["", ""], [None, None], "8 of 8 words do not match"),
    ],
)
def test_mismatch_is_reported_without_shifting_other_lines(text, sung_lines, expected, pattern):
    words, warnings = align_synthetic(text, sung_lines)
    assert get_sung_line_indices(words) == expected
    assert len(warnings) == bool(pattern)
    assert all(re.search(pattern, warning) for warning in warnings), warnings


@pytest.mark.parametrize(
    ("line", "sung_lines", "heading"),
    [("Solo", ["solo"], ""), ("A B C", ["a bee see"], ""), ("Solo", [], "Solo"), ("G C D", [], "")],
)
def test_audio_decides_between_annotation_and_sung_line(line, sung_lines, heading):
    words, warnings = align_synthetic(f"{VERSE}\n{line}\n{CHORUS}", [VERSE, *sung_lines, CHORUS])
    expected = f"{VERSE} {line if sung_lines else ''} {CHORUS}".split()
    assert [word.text for word in words] == expected
    assert "".join(word.heading for word in words) == heading
    assert not warnings


def test_extractor_processes_only_vocal_segments_with_bounded_buffer():
    """The input is a ramp and the model is the identity, so each emission equals its own time."""
    durations_s = []

    def compute_log_probs(vocals, device):
        durations_s.append(len(vocals) / 16_000)
        return torch.tensor(vocals[: len(vocals) // 320 * 320 : 320, None]).expand(-1, 3)

    model = SimpleNamespace(alphabet={"a": 2}, blank_id=0, space_id=1, sample_rate=16_000)
    model.compute_log_probs = compute_log_probs
    extractor = EmissionExtractor(model, "a", CPU)
    for start_s in range(0, 98, 7):
        ramp = Audio(start_s + torch.arange(7 * 8000.0)[None] / 8000, 8000)
        segments = [Segment(start_s, start_s + 7)] if 21 <= start_s < 49 else []
        extractor.add_chunk(Mock(segments=segments, get_stems=Mock(return_value=(ramp, None))))
        assert len(extractor._buffer) < 20 * 16_000
    times = np.arange(98 * FRAME_RATE) / FRAME_RATE
    expected = np.where((times >= 20) & (times < 50), times, INACTIVE_LOG_PROB)
    np.testing.assert_allclose(extractor.finalize_emissions().letters[:, 0], expected, 1e-4)
    assert sum(durations_s) == 36


@pytest.mark.parametrize("seed", range(10))
def test_match_notes_equals_exhaustive_search(seed):
    syllable_onsets, note_onsets = np.sort(np.random.default_rng(seed).uniform(0, 3, (2, 6)))
    scores = 1 - np.abs(syllable_onsets[:, None] - note_onsets) / 0.6
    expected = max(
        scores[rows, columns].sum()
        for size in range(1, 7)
        for rows, columns in itertools.product(itertools.combinations(range(6), size), repeat=2)
    )
    syllables = [Syllable("la", onset_s, onset_s) for onset_s in syllable_onsets]
    matches = match_notes(syllables, [Note(onset_s, onset_s, 60) for onset_s in note_onsets])
    pairs = [(index, match) for index, match in enumerate(matches) if match is not None]
    assert sum(scores[pair] for pair in pairs) == pytest.approx(expected)
    assert all(first[1] < second[1] for first, second in itertools.pairwise(pairs))


def create_word(text, boundaries, line):
    """Create a word whose syllables are separated by "|" in ``text``."""
    syllables = tuple(map(Syllable, text.split("|"), boundaries[:-1], boundaries[1:], strict=True))
    return Word(boundaries[0], boundaries[-1], text.replace("|", ""), syllables, line)


ONSETS = [2, 2.5, 3, 3.5, 4, 64, 64.5]
NOTES = [Note(onset_s, onset_s + 0.5, 60 + index) for index, onset_s in enumerate(ONSETS)]
WORDS = [
    Word(0, 0, "unsung", line=0, heading="Verse", fits=False),
    create_word("O|ver,", [2.05, 2.95, 3.45], 1),
    create_word("ev|e|ry", [3.45, 3.7, 4.05, 4.5], 1),
    Word(4.5, 4.5, "-", line=1),
    create_word("spoken", [62, 62.5], 2),
    create_word('="café"<b>', [64, 65], 2),
]


def test_assign_lyrics_gives_every_syllable_a_note():
    lyrics = assign_lyrics(WORDS, NOTES)
    texts = [lyric and lyric.text + "-" * lyric.hyphen for lyric in lyrics]
    assert texts == ["O-", None, "ver,", "eve-", "ry\xa0-", 'spoken ="café"<b>', None]
    assert lyrics[0].heading == "Verse"
    assert assign_lyrics(WORDS, []) == []


@pytest.fixture
def directory(tmp_path):
    analysis = replace(create_steady_analysis(NOTES, 66), words=WORDS, file_name="a b.mp3")
    Transcription(analysis, ScoreSettings(title="Two\n[lines]", transpose=2)).save(tmp_path)
    return tmp_path


def read_score_lyrics(directory):
    notes = converter.parse(directory / "score.musicxml", forceSource=True).flatten().notes
    return [(lyric.text, lyric.syllabic) for note in notes for lyric in note.lyrics]


def test_save_writes_csv_lrc_ultrastar_and_musicxml_lyrics(directory):
    with (directory / "words.csv").open(encoding="utf-8-sig") as file:
        header, *rows = csv.reader(file)
    assert header == ["onset_s", "offset_s", "word"]
    assert rows[1] == ["2.050", "3.450", "Over,"]
    assert [row[2] for row in rows[2:]] == ["every", "-", "spoken", '\'="café"<b>']
    assert (directory / "lyrics.lrc").read_text("utf-8").splitlines() == [
        *("[ti:Two (lines)]", "[ar:Band]", "[00:02.05]Over, every -", "[00:04.50]"),
        *('[01:02.00]spoken ="café"<b>', "[01:05.00]"),
    ]
    chart_path = directory / "ultrastar.txt"
    assert "#MP3:a b.mp3\n" in chart_path.read_text("utf-8")
    assert "\nF " in chart_path.read_text("utf-8")
    chart = read_chart(chart_path)
    expected = sorted([*NOTES[:3], (3.5, 3.7, 63), (3.7, 4, 63), *NOTES[4:]])
    np.testing.assert_allclose(chart.notes, expected, atol=0.02)
    texts = [[text for _, text in line] for line in chart.words]
    assert texts == [["Over,", "every"], ["spoken", '="café"<b>']]
    assert read_score_lyrics(directory)[:2] == [("O", "begin"), ("ver,", "end")]


def test_edited_words_are_validated_and_engraved(directory):
    path = directory / "words.csv"
    assert sepmelody.load_transcription(directory).words == WORDS
    edited = path.read_text("utf-8-sig").replace('2.050,3.450,"Over,"', "2.5,3.45,Un-der")
    path.write_text(edited, "utf-8-sig")
    assert sepmelody.engrave(directory).words[1].syllables[0][:2] == ("Un", 2.5)
    assert read_score_lyrics(directory)[:2] == [("Un", "begin"), ("der", "end")]
    assert path.read_text("utf-8-sig") == edited
    for text, cause in (
        (edited + "65,66,more\n", "7 rows"),
        (edited.replace("62.0", "1.0"), "order"),
    ):
        path.write_text(text, "utf-8")
        with pytest.raises(AnnotationError, match=rf"words\.csv.*{cause}"):
            sepmelody.engrave(directory)


@pytest.mark.parametrize(
    "convert_text",
    [
        lambda text: text.encode().decode("cp1252").encode(),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace('"Over,"', "Over,").encode(),
        lambda text: text.replace(",word", ",Wort").encode(),
        lambda text: text.replace("é", "e\u0301").encode(),
        lambda text: re.sub(r"(?m)^(\d[^,]*,[^,]*,).*", r"\1", text).encode(),
        lambda text: re.sub(r"(?m)^([^,]*,[^,]*),.*", r"\1", text).encode(),
    ],
    ids=[
        "mojibake",
        "Windows-1252",
        "unquoted comma",
        "renamed column",
        "NFD",
        "empty column",
        "no word column",
    ],
)
def test_spreadsheet_artifacts_do_not_change_words(directory, convert_text):
    path = directory / "words.csv"
    assert path.read_bytes().startswith(codecs.BOM_UTF8)
    path.write_bytes(convert_text(path.read_text("utf-8-sig")))
    assert sepmelody.load_transcription(directory).words == WORDS


def test_word_accuracy_counts_unaligned_word_as_error():
    assert compute_word_accuracy([1, 2, 3, 4], [1.29, 2.31, None, 3.8]) == 0.5


def create_small_model(directory):
    """Save a tokenizer and a feature extractor, and return a matching model with random weights."""
    (directory / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "ö": 2, "n": 3}))
    transformers.Wav2Vec2CTCTokenizer(directory / "vocab.json").save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 4}
    return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(conv_dim=[4] * 7, **sizes))


def test_transcribe_command_prints_no_progress_bar_or_leak_report(tmp_path):
    create_small_model(tmp_path).save_pretrained(tmp_path)
    write_wav(tmp_path / "a.wav", generate_tone(2))
    (tmp_path / "a.txt").write_text("nön\n", "utf-8")
    options = ["--out=out", "--lyrics=a.txt", f"--lyrics-model={tmp_path}", "--device=cpu"]
    process = run_python("-m", "sepmelody", "transcribe", "a.wav", *options, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "nanobind" not in process.stderr
    assert "Loading weights" not in process.stderr


def test_hub_model_without_safetensors_is_not_sent_for_conversion(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--example--pickle-only", "a" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    create_small_model(snapshot).config.save_pretrained(snapshot)
    conversion = Mock(side_effect=OSError("conversion requested"))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", conversion)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    # A cache hit selects local_files_only, so no request leaves the process.
    monkeypatch.setattr(
        "sepmelody.transcription.lyrics.acoustic.try_to_load_from_cache", lambda *_: "cached"
    )
    with pytest.raises(SettingsError, match="does not appear to have a file named model"):
        create_aligner("Schöne\n", CPU, "example/pickle-only")
    conversion.assert_not_called()
    assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ


def test_local_model_requires_config_safetensors_and_ctc_head(tmp_path):
    model = create_small_model(tmp_path)
    with pytest.raises(SettingsError, match="not a directory with a config"):
        create_aligner("Schöne\n", CPU, tmp_path)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(SettingsError, match="safetensors"):
        create_aligner("Schöne\n", CPU, tmp_path)
    model.wav2vec2.save_pretrained(tmp_path)
    with pytest.raises(SettingsError, match="no trained CTC head"):
        create_aligner("Schöne\n", CPU, tmp_path)
    model.save_pretrained(tmp_path)
    aligner = create_aligner("Schöne\n", CPU, tmp_path)
    assert aligner._lyrics.syllables[0][0] == [("Schö", "ö"), ("ne", "n")]
    with pytest.raises(SettingsError, match="Unknown language 'klingon'"):
        create_aligner("Schöne\n", CPU, tmp_path, "klingon")


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="requires espeak-ng")
def test_default_model_aligns_synthesized_speech(tmp_path, caplog):
    reference = {1.0: "morning", 1.9: "light", 13.2: "seventeen", 14.3: "yellow", 15.1: "birds"}
    vocals = np.zeros(17 * 16_000, np.float32)
    for onset_s, word in reference.items():
        subprocess.run(["espeak-ng", "-ven-us", "-w", tmp_path / "a.wav", word], check=True)
        speech = sepmelody.load(tmp_path / "a.wav")
        samples = soxr.resample(speech.numpy()[0], speech.sample_rate, 16_000)
        vocals[round(onset_s * 16_000) :][: len(samples)] += samples
    lyrics = "Morning light,\nthe mountain is calling\n[Chorus]\n17 yellow birds\n"
    options = {"model": lambda mixture: mixture, "segments": [(1, 2.5), (13.2, 16)]}
    words = sepmelody.transcribe(vocals, 16_000, lyrics=lyrics, **options).words
    onsets = [word.onset_s for word in words if word.syllables]
    assert onsets == pytest.approx(list(reference), abs=0.3)
    assert len(words) == 9
    assert "the mountain is calling" in caplog.text
