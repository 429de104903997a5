import numpy as np
import pytest
from helpers import generate_tone, write_wav

from sepmelody.datasets.ultrastar import find_charts, load_charts, read_chart
from sepmelody.errors import AnnotationError

NOTES = ": 0 5 0 la\n- 8\n* 10 5 2 la\n"


@pytest.mark.parametrize(
    "text",
    [
        f"#BPM:150\n#GAP:\n{NOTES}",
        f"\ufeff#bpm: 150,0\n\n{NOTES}F 20 1 0 hey\nR 22 1 0 ho\nE\n: 30 5 7 old\n".replace(
            "\n", "\r\n"
        ),
        f"#BPM:150\nP1\n{NOTES}P2\n: 0 5 7 la\nE",
        f"#BPM:150\nP 2\n: 0 5 7 la\nP 1\n{NOTES}P 3\n: 10 5 9 la\nP4\n: 20 5 9 la\nE",
        f"#BPM:150\nP2\n{NOTES}",
        f"#BPM:150\n{NOTES}".replace("\n", "\r"),
        "#BPM:150\n#RELATIVE:YES\nP2\n: 0 5 7 a\n- 6 20\nP1\n: 0 5 0 a\n- 6 8\n: 2 5 2 a\n",
        "#BPM:150\n#RELATIVE:YES\n: 0 5 0 la\n- 6 8\n: 2 5 2 la\n",
        "#BPM:150\n#GAP:-1000,0\n: 10 5 0 la\n: 20 5 2 la\n",
    ],
)
def test_read_chart_accepts_format_variants(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    np.testing.assert_allclose(read_chart(tmp_path / "a.txt").notes, [(0, 0.5, 60), (1, 1.5, 62)])


def test_read_chart_groups_notes_by_line(tmp_path):
    (tmp_path / "a.txt").write_text(f"#BPM:150\n{NOTES}: 15 2 4 la\n- 18\nF 20 1 0 hey\n- 22\n")
    lines = read_chart(tmp_path / "a.txt").lines
    assert [[note.midi for note in line] for line in lines] == [[60], [62, 64]]


@pytest.mark.parametrize("texts", [("O", "~", "ver", " me", " ,"), ("O", "~", "ver ", "me ", ", ")])
def test_leading_or_trailing_space_separates_words(tmp_path, texts):
    notes = "".join(f": {10 * beat} 5 0 {text}\n" for beat, text in enumerate(texts))
    (tmp_path / "a.txt").write_text(f"#BPM:150\n{notes}- 50\nF 60 1 0 hey\nE \n")
    assert read_chart(tmp_path / "a.txt").words == [[(0, "Over"), (3, "me")], [(6, "hey")]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NOTES, "#BPM"),
        (f"#ENCODING:CP9\n#BPM:150\n{NOTES}", "#ENCODING:CP9"),
        (f"#BPM:150\n#GAP:soon\n{NOTES}", "#GAP"),
        ("#BPM:150\n: 0 five 0 la\n", "line 2"),
        ("#BPM:150\nB 8 200\n", "line 2"),
        (f"#VERSION:2.0.0\n#BPM:150\n{NOTES}", "version 2"),
    ],
)
def test_invalid_chart_error_names_file_and_cause(tmp_path, text, cause):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(AnnotationError, match=rf"a\.txt.*{cause}"):
        read_chart(tmp_path / "a.txt")


@pytest.mark.parametrize(
    "tag", ["#MP3:Zoé, live.wav", "#MP3:a.wav\n#AUDIO:zoé, LIVE.WAV", "#MP3:Zoé, live.mp3"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_audio_tag_ignores_case_encoding_and_suffix(tmp_path, tag, encoding):
    directory = tmp_path / "pop/Zoé"
    write_wav(directory / "a.wav", generate_tone(1))
    write_wav(directory / "Zoé, live.wav", generate_tone(2))
    (directory / "license.txt").write_text("# Licence\nCC0")
    (directory / "Zoé - Live.TXT").write_text(f"{tag}\n#BPM:150\n{NOTES}", encoding)
    (track,) = load_charts(tmp_path)
    assert (track.name, track.load().mixture.duration) == ("pop/Zoé", 2)


def test_missing_audio_is_not_replaced_by_another_file(tmp_path):
    write_wav(tmp_path / "a/instrumental.wav", generate_tone(1))
    for name in ("song", "duet"):
        (tmp_path / f"a/{name}.txt").write_text(f"#MP3:missing.mp3\n#BPM:150\n{NOTES}")
    assert [chart.name for chart in find_charts(tmp_path)] == ["a/duet", "a"]
    with pytest.raises(AnnotationError, match=r"duet\.txt.*#MP3"):
        load_charts(tmp_path)[0].load()


@pytest.mark.parametrize(
    ("header", "encoding", "word"),
    [
        ("#ENCODING:CP1250\n", "cp1250", "żółć"),
        ("#encoding: CP1252\n", "cp1252", "déjà"),
        ("#ENCODING:UTF8\n", "utf-8", "żółć"),
        ("#ENCODING:CP1252\n", "utf-8-sig", "żółć"),
        ("#ENCODING:AUTO\n", "utf-8", "żółć"),
        ("", "cp1252", "déjà"),
        ("", "utf-16", "żółć"),
    ],
)
def test_read_chart_decodes_words(tmp_path, header, encoding, word):
    (tmp_path / "a.txt").write_text(f"{header}#BPM:150\n: 0 5 0 {word}\n", encoding)
    assert read_chart(tmp_path / "a.txt").words == [[(0, word)]]


def test_artist_tag_is_the_singer(tmp_path):
    (tmp_path / "a.txt").write_text(f"#ARTIST:The Band\n#BPM:150\n{NOTES}")
    assert load_charts(tmp_path)[0].singer == "the band"
