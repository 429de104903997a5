import numpy as np
import pytest

from sepmelody import Melody
from sepmelody.errors import AnnotationError
from sepmelody.io.annotations import (
    check_annotations,
    read_melody,
    read_segments,
    write_melody,
    write_segments,
)
from sepmelody.io.table import read_table


def write_csv(tmp_path, text, encoding="utf-8"):
    (tmp_path / "file.csv").write_bytes(text.encode(encoding))
    return tmp_path / "file.csv"


@pytest.mark.parametrize(
    "text",
    [
        "0,0\n0.5,220.5\n1,440\n",
        "0\t0\r\n0.5\t220.5\r\n1\t440",
        "0   0\r0.5   220.5\r1   440\r",
        "\ufeffTime;F0 (Hz)\n0;0\n0,5;220,5\n1;440\n;\n",
        '"0","0"\n"0,5","220,5"\n"1","440"\n',
        "Take 2, second try\n\ntime, frequency\n0, -100\n\n0.5, 220.5\n1, 4.4e2\n",
        "# time hz\n0 nan\n0.5 220.5\n1 440\n",
        "time,f0\n0,\n0.5,220.5\n1,440\n",
        "F0_HZ,TIME_MS\n0,0\n220.5,500\n440,1000\n",
        ",time,pitch\n0,0,0\n1,0.5,220.5\n2,1,440\n",
        "time_s,f0_hz,voiced,confidence\n0,99,0,0.1\n0.5,220.5,1,1\n1,440,TRUE,1\n",
        "time,midi\n0,0\n0.5,57.0393\n1,69\n",
    ],
)
def test_read_melody_accepts_csv_dialects(tmp_path, text):
    melody = read_melody(write_csv(tmp_path, text))
    assert melody.times.tolist() == [0, 0.5, 1]
    np.testing.assert_allclose(melody.f0_hz * melody.voiced, [0, 220.5, 440], rtol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "1.5\t3\tverse, first\n\\\t100\t900\n62\t70.25\t\n",
        "start,end\n62,70.25\n1.5,3\n",
        "Start;End;Label\n0;1,5;Non-vocal\n1,5;3;vocal\n62;70,25;Vocal\n",
        "onset,duration\n1.5,1.5\n62,8.25\n",
        "0:01.5 0:03\n1:02 1:10.25\n",
        "label,start,end\nverse,1.5,3\ninstrumental,3,62\nchorus,62,70.25\n",
    ],
)
def test_read_segments_accepts_csv_dialects(tmp_path, text):
    assert read_segments(write_csv(tmp_path, text)) == [(1.5, 3), (62, 70.25)]


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (read_melody, "0,100\n0.1,1OO\n", "line 2.*1OO"),
        (read_melody, "0,100\n0.2,100\n0.1,100\n", "line 3.*increase"),
        (read_melody, "100\n200\n", "time in seconds"),
        (read_melody, "0,00,220,5\n0,01,220,5\n", "increase"),
        (read_melody, "hello\n", "no rows"),
        (read_segments, "5,2\n", "line 1.*from 5 to 2"),
        (read_segments, "1\t1\tin\n2\t2\tout\n", "point labels"),
        (read_segments, "1,5,3,25\n", "decimal comma"),
    ],
)
def test_parse_errors_name_file_and_cause(tmp_path, read, text, cause):
    with pytest.raises(AnnotationError, match=rf"file\.csv.*{cause}"):
        read(write_csv(tmp_path, text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_read_segments_accepts_common_encodings(tmp_path, encoding):
    assert read_segments(write_csv(tmp_path, "1\t2\tété\r\n", encoding)) == [(1, 2)]


def test_binary_file_is_rejected(tmp_path):
    with pytest.raises(AnnotationError, match="not a text file"):
        read_melody(write_csv(tmp_path, "PK\3\4\0\0"))


def test_annotations_round_trip(tmp_path):
    times = np.array([0, 0.02, 43_199.98])
    melody = Melody(times, np.array([100, 200.25, 300]), np.array([True, False, True]), times * 0)
    write_melody(tmp_path / "m.csv", melody)
    loaded = read_melody(tmp_path / "m.csv")
    assert np.array_equal(loaded.times, times) and np.array_equal(
        loaded.signed_f0_hz, melody.signed_f0_hz
    )
    for segments in ([], [(0.5, 1.25)]):
        write_segments(tmp_path / "s.txt", segments)
        assert read_segments(tmp_path / "s.txt") == segments


def test_melody_is_unvoiced_between_sparse_rows():
    melody = Melody.from_f0([0.0, 0.1, 0.2, 1.0, 1.1], [100] * 5)
    np.testing.assert_allclose(melody.at(np.array([0.05, 0.6, 1.05, 2])), [100, 0, 100, 0])


def test_unit_row_is_merged_into_header(tmp_path):
    (tmp_path / "f0.csv").write_text("time,f0,voiced\n(ms),(Hz),\n0,220,0\n20,230,1\n")
    melody = read_melody(tmp_path / "f0.csv")
    assert (melody.times.tolist(), melody.signed_f0_hz.tolist()) == ([0, 0.02], [-220, 230])


@pytest.mark.parametrize("cell", ["n/a", "about 1.5", "#VALUE!"])
def test_invalid_first_row_is_not_parsed_as_header(tmp_path, cell):
    (tmp_path / "cuts.csv").write_text(f"start,end,label\n{cell},3.25,vocal\n4,5,vocal\n")
    with pytest.raises(AnnotationError, match="line 2"):
        read_segments(tmp_path / "cuts.csv")


@pytest.mark.parametrize(
    "text",
    [
        "start,end\n0.5s,2.0s\n",
        "500 ms;2 sec\n",
        "start (msec),end (msec)\n500,2000\n",
        "startMs\tdurationMs\n500\t1500\n",
        "start,dur\n0.5,1.5\n",
        "End time,Start time\n2,0.5\n",
        "Start of the verse,End time\n0.5,2\n",
        "start (ms) end (ms)\n500 2000\n",
        "start,end\nms,ms\n500,2000\n",
        "start (min:sec),end (min:sec)\n0:00.5,0:02\n",
        "Anfang;Ende\n0,5;2\n",
        "0,5 2,0\n",
        "Exported 2024-01-05 12:30\nRate,44100\nstart,end\n0.5,2\nstart,end\n",
        "Song 2\n0.5\t2\n",
        "| start | end |\n|---|---|\n| 0.5 | 2 |\n",
        "TIME,VALUE,DURATION,LABEL\n0.5,0,1.5,\n",
        "start,end,vocal\n0,0.5,0.0\n0.5,2,1.0\n",
        "start,end,label,is_vocal\n0,0.5,a,No\n0.5,2,b,Yes\n",
        "start,end,vocal\n0,0.5,\n0.5,2,1\n",
        "0,0.5,0\n0.5,2,1\n",
        "0.5,2,0.25\n",
        "start,end,id\n0.5,2,0\n",
        "start,end,instrumental\n0,0.5,1\n0.5,2,0\n",
        "start,end,singing\n-,-,-\n0,0.5,0.2\n0.5,2,0.9\n",
        "frame_start_s,frame_end_s\n0.5,2\n",
        ",0.5,2\n",
        "0 0.5 no vocals\n0.5 2 no more\n",
        "start,end,lyrics\n0.5,2,Music\n",
    ],
)
def test_read_segments_parses_units_titles_and_flags(tmp_path, text):
    assert read_segments(write_csv(tmp_path, text)) == [(0.5, 2)]


@pytest.mark.parametrize(
    ("label", "is_vocal"),
    [
        *((label, False) for label in ("Instrumental intro", "rest", "[Guitar solo 2]", "nosing")),
        *((label, False) for label in ("Intro (no vocals)", "SILENCE", "non_vocal", "Break1")),
        *((label, True) for label in ("No", "the rest of my life", "Verse 1", "vocal solo", "")),
        *((label, True) for label in ("vocals + instrumental", '"Music is my life', "No more")),
    ],
)
def test_label_is_vocal_unless_it_has_only_non_vocal_words(tmp_path, label, is_vocal):
    for extra_row, extra_segments in [("", []), ('3\t4\tla"\n', [(3, 4)])]:
        segments = read_segments(write_csv(tmp_path, f"1\t2\t{label}\n{extra_row}"))
        assert segments == [(1, 2)] * is_vocal + extra_segments


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (read_segments, '[{"start": 0.5, "end": 2}]', "JSON"),
        (read_segments, "[\n [0.5, 2],\n [3, 4]\n]", "JSON"),
        (read_segments, "O.5,2\n3,4\n", "line 1.*O.5"),
        (read_segments, "O.5,2.O\n3,4\n", "line 1.*O.5"),
        (read_segments, "0.5 2\n3,4\n5,6\n", "line 1"),
        (read_segments, "start,end\nsoon,later\n3,4\n", "line 2.*soon"),
        (read_segments, "start,end\n?,?\n3,4\n", "line 2"),
        (read_segments, "start,end\nsoon,later\n", "line 2.*soon"),
        (read_segments, "first verse,then the chorus\n", "no rows"),
        (read_segments, "start,span\n1,2\n", "end or duration"),
        (read_segments, "start_sample,end_sample\n0,44100\n", "in sample"),
        (read_segments, "start (msec),end\n500,2000\n", "column 2 a unit"),
        (read_segments, "start_ms;end_ms\n500;2,000\n", "thousands"),
        (read_segments, "start,end\n0,5,2,5\n", "line 2.*more numbers"),
        (read_segments, ",2,3\n3,4,5\n", "line 1"),
        (read_segments, "1,yes\n", "not a number"),
        (read_melody, "O,220\n0.01,220\n", "line 1"),
        (read_melody, "time,pitch\n0,0\n0.01,60\n0.02,62.5\n", "line 3.*MIDI"),
        (read_melody, "time,midi\n0,220\n", "220 is not a MIDI"),
        (read_melody, "time,pitch (cents)\n0,5700\n", "Hz or MIDI"),
        (read_melody, "0,220\n10,220\n20,220\n", "time_ms"),
        (read_melody, "frame,f0\n0,220\n1,220\n", "in frame"),
        (read_melody, '"time" "f0"\n"1" 30 220\n', "more numbers"),
        (read_melody, "time,f0,voiced\n0,220,perhaps\n", "line 2.*perhaps"),
    ],
)
def test_invalid_rows_and_ambiguous_units_are_rejected(tmp_path, read, text, cause):
    with pytest.raises(AnnotationError, match=rf"file\.csv.*{cause}"):
        read(write_csv(tmp_path, text))


def test_column_title_resolves_ambiguous_unit(tmp_path):
    melody = read_melody(write_csv(tmp_path, "time_s,f0_hz\n0,70\n10,75\n"))
    assert (melody.times.tolist(), melody.f0_hz.tolist()) == ([0, 10], [70, 75])


def test_read_segments_expands_tilde(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(write_csv(tmp_path, "1,2\n").parent))
    assert read_segments("~/file.csv") == [(1, 2)]


@pytest.mark.parametrize(
    ("segments", "melody"),
    [
        ([(500, 2000)], None),
        ([(0, 2000), (3000, 5000)], None),
        (None, Melody.from_f0([0, 10, 10.1], [0, 220, 220])),
    ],
)
def test_check_annotations_rejects_times_outside_audio(segments, melody):
    with pytest.raises(AnnotationError, match=r"a\.wav: lasts 6\.0 s"):
        check_annotations("a.wav", 6, segments, melody)


def test_check_annotations_warns_for_excerpt(caplog):
    check_annotations("a.wav", 6, [(0, 9999)], Melody.from_f0([0, 100], [0, 0]))
    assert not caplog.text
    check_annotations("a.wav", 6, [(1, 3), (200, 210)], None)
    assert "200 s" in caplog.text


@pytest.mark.parametrize(
    ("labels", "duration_s", "expected"),
    [
        ("Intro/Verse 1/Solo/Chorus/Break/Outro", 2, "-v-v--"),
        ("Outro chorus/Intro (vocals)/Guitar verse/Solo #2", 20, "vv--"),
        ("I/love/music,/break/the/silence/sil", 0.5, "vvvvvv-"),
        ("Intro/all my loving/Break/I will send/Solo", 10, "-v-v-"),
    ],
)
def test_section_labels_are_distinguished_from_lyrics(tmp_path, labels, duration_s, expected):
    rows = [f"{30 * i}\t{30 * i + duration_s}\t{x}\n" for i, x in enumerate(labels.split("/"))]
    segments = read_segments(write_csv(tmp_path, "".join(rows)))
    assert [start for start, _ in segments] == [30 * i for i, x in enumerate(expected) if x == "v"]


@pytest.mark.parametrize("duration_s", [6, 200])
def test_single_segment_in_milliseconds_is_rejected(duration_s):
    with pytest.raises(AnnotationError, match="start_ms"):
        check_annotations("a.wav", duration_s, [(0, 2000)], None)


@pytest.mark.parametrize("title", ["Note #", "note index", "old note", "error_hz", "time delta"])
def test_helper_column_does_not_replace_column_with_exact_title(tmp_path, title):
    melody = read_melody(write_csv(tmp_path, f"{title},time,note\n1,0,57\n2,0.5,69\n"))
    assert (melody.times.tolist(), melody.f0_hz.tolist()) == ([0, 0.5], [220, 440])


@pytest.mark.parametrize("header", ["", "start,end,word\n"])
def test_text_cells_keep_unquoted_commas(tmp_path, header):
    path = write_csv(tmp_path, f'{header}0,1,Hello,\n1,2,no,no\n2,3,"yes,"\n3,4,end\n')
    table = read_table(path, ["start"], ["end"])
    assert table.get_text_cells(2) == ["Hello,", "no,no", "yes,", "end"]
