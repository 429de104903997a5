"""Valid media decodes completely and aligned; corrupt media raises an error that names it."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import encode_media, generate_tone, write_wav

from sepmelody import load
from sepmelody.errors import AudioError, NotMediaError
from sepmelody.io.decode import open_audio

SAMPLE_RATE = 48_000
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 6 * SAMPLE_RATE)).astype(np.float32)
COVER_ART = np.random.default_rng(1).bytes(100_000)


def write_noise(directory, name, codec, **options):
    if codec == "vorbis":
        return write_wav(directory / name, NOISE, SAMPLE_RATE, "VORBIS", format="OGG")
    return encode_media(directory / name, [NOISE], SAMPLE_RATE, codec, **options)


def build_ape_tag():
    item = struct.pack("<II", len(COVER_ART), 2) + b"Cover Art (Front)\0" + COVER_ART
    header, footer = (
        b"APETAGEX" + struct.pack("<4I8x", 2000, len(item) + 32, 1, flags)
        for flags in (0xA000_0000, 0x8000_0000)
    )
    return header + item + footer


def build_id3_tag():
    return b"ID3\4\0\0" + bytes(len(COVER_ART) >> 7 * i & 127 for i in (3, 2, 1, 0)) + COVER_ART


def remux_packets(source, target, map_time):
    """Copy packets. ``map_time`` returns an audio packet's new time, or None to drop it."""
    with av.open(str(source)) as reader, av.open(str(target), "w") as writer:
        streams = [writer.add_stream_from_template(stream) for stream in reader.streams]
        for packet in reader.demux():
            if packet.size and packet.stream.type == "audio":
                time = map_time(packet.pts * packet.time_base)
                packet.pts = packet.dts = None if time is None else round(time / packet.time_base)
            if packet.size and packet.pts is not None:
                packet.stream = streams[packet.stream.index]
                writer.mux(packet)
    return target


@pytest.mark.parametrize("xing", ["0", "1"])
@pytest.mark.parametrize(
    "tail", [bytes(20_000), build_ape_tag(), build_id3_tag()], ids=["zeros", "ape", "id3"]
)
@pytest.mark.parametrize("copy_count", [1, 3])
def test_mp3_ignores_trailing_tags_and_padding(tmp_path, caplog, xing, tail, copy_count):
    path = encode_media(
        tmp_path / "a.mp3",
        [NOISE[:, :SAMPLE_RATE]],
        SAMPLE_RATE,
        "mp3",
        options={"write_xing": xing},
    )
    path.write_bytes((path.read_bytes() + tail) * copy_count)
    assert load(path).duration == pytest.approx(copy_count, rel=0.06)
    assert not caplog.text


@pytest.mark.parametrize(("name", "codec"), [("a.opus", "libopus"), ("a.ts", "aac")])
def test_concatenated_files_with_restarting_timestamps_are_decoded(tmp_path, caplog, name, codec):
    parts = [
        encode_media(
            tmp_path / name, [generate_tone(s, SAMPLE_RATE)], SAMPLE_RATE, codec
        ).read_bytes()
        for s in (1, 2)
    ]
    (tmp_path / name).write_bytes(b"".join(parts))
    assert load(tmp_path / name).duration == pytest.approx(3, abs=0.1)
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.wav", "pcm_s16le"), ("a.aiff", "pcm_s16be"), ("a.m4a", "aac"), ("a.wma", "wmav2")],
)
def test_non_concatenable_formats_are_rejected(tmp_path, name, codec):
    parts = [
        encode_media(
            tmp_path / name, [generate_tone(s, SAMPLE_RATE)], SAMPLE_RATE, codec
        ).read_bytes()
        for s in (1, 2)
    ]
    (tmp_path / name).write_bytes(parts[0] + build_id3_tag())
    assert load(tmp_path / name).duration == pytest.approx(1, abs=0.1)
    (tmp_path / name).write_bytes(b"".join(parts))
    with pytest.raises(AudioError, match=f"{name}: is several concatenated files"):
        load(tmp_path / name)


@pytest.mark.parametrize(("start", "end"), [(0, 3), (2, 5), (3, 6)])
def test_flac_trimmed_by_stream_copy_is_decoded(tmp_path, start, end):
    original = write_noise(tmp_path, "a.flac", "flac")
    path = remux_packets(original, tmp_path / "b.flac", lambda t: t if start <= t < end else None)
    with av.open(str(path)) as file:
        assert file.duration == 6 * av.time_base
    assert load(path).duration == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize(
    ("name", "codec", "video_s"),
    [
        ("a.mkv", "flac", 6),
        ("a.avi", "pcm_s16le", 6),
        ("a.w64", "pcm_s16le", 0),
        ("a.wav", "adpcm_ms", 0),
        ("a.wav", "adpcm_ima_wav", 0),
        ("a.wav", "mp3", 0),
        ("a.caf", "pcm_s16le", 0),
        ("a.au", "pcm_s16be", 0),
        ("a.wma", "wmav2", 0),
        ("a.flv", "aac", 0),
        ("a.ogg", "vorbis", 0),
        ("a.opus", "libopus", 0),
    ],
)
def test_truncated_file_is_rejected(tmp_path, caplog, name, codec, video_s):
    path = write_noise(tmp_path, name, codec, video_s=video_s)
    assert load(path).duration == pytest.approx(6, abs=0.1) and not caplog.text
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(AudioError, match=f"{name}.*truncated"):
        load(path)


def test_mpegts_accepts_trailing_zeros_and_warns_if_truncated(tmp_path, caplog):
    path = write_noise(tmp_path, "a.ts", "mp2")
    original = path.read_bytes()
    path.write_bytes(original + bytes(188 * 1000))
    assert load(path).duration == pytest.approx(6, abs=0.1) and not caplog.text
    path.write_bytes(original[: len(original) // 2 + 1])
    assert load(path).duration < 3.1 and "may be truncated" in caplog.text


@pytest.mark.parametrize("offset_fraction", [0.5, 0.8])
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.ogg", "vorbis", {}),
        ("a.opus", "libopus", {}),
        ("a.webm", "libopus", {}),
        ("a.m4a", "aac", {"movflags": "faststart"}),
        ("a.mp3", "mp3", {"write_xing": "0"}),
    ],
)
def test_zeroed_bytes_are_rejected(tmp_path, name, codec, options, offset_fraction):
    path = write_noise(tmp_path, name, codec, options=options)
    data = bytearray(path.read_bytes())
    start = int(offset_fraction * len(data))
    data[start : start + 6000] = bytes(6000)
    path.write_bytes(data)
    with pytest.raises(AudioError, match=f"{name}: is corrupt"):
        load(path)


def test_short_corruption_is_replaced_by_silence(tmp_path, caplog):
    path = write_noise(tmp_path, "a.flac", "flac")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    decoded = load(path).numpy()
    is_changed = np.abs(decoded - NOISE) > 1e-4
    assert 0 < is_changed.sum() < SAMPLE_RATE / 4 and not decoded[is_changed].any()
    assert "a.flac: has gaps or corrupt frames" in caplog.text


@pytest.mark.parametrize(("name", "codec"), [("a.mka", "flac"), ("a.m4a", "alac")])
def test_timestamp_gap_is_filled_with_silence(tmp_path, caplog, name, codec):
    original = write_noise(tmp_path, name, codec)
    decoded = load(
        remux_packets(original, tmp_path / f"gap {name}", lambda t: None if 2 <= t < 3 else t)
    )
    assert decoded.duration == pytest.approx(6, abs=0.002)
    assert not decoded.samples[:, int(2.1 * SAMPLE_RATE) : 3 * SAMPLE_RATE].any()
    np.testing.assert_allclose(
        decoded.numpy()[:, -SAMPLE_RATE:], NOISE[:, -SAMPLE_RATE:], atol=1e-4
    )
    assert "near 2." in caplog.text


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "flac"), ("a.mov", "alac")])
def test_audio_delay_in_video_is_preserved(tmp_path, name, codec):
    video = write_noise(tmp_path, name, codec, video_s=6)
    decoded = load(
        remux_packets(video, tmp_path / f"late {name}", lambda t: t + Fraction(3, 2))
    ).numpy()
    np.testing.assert_allclose(
        decoded, np.pad(NOISE, [(0, 0), (3 * SAMPLE_RATE // 2, 0)]), atol=1e-4
    )


@pytest.mark.parametrize("name", ["list.m3u8", "list.mp3"])
@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile a.ts\n",
    ],
    ids=["live", "ended", "concat"],
)
def test_playlist_is_not_media(tmp_path, name, text):
    encode_media(tmp_path / "a.ts", [generate_tone(1, SAMPLE_RATE)], SAMPLE_RATE, "aac")
    (tmp_path / name).write_text(text)
    with pytest.raises(NotMediaError, match=f"{name}.*playlist"):
        load(tmp_path / name)


def test_synthesis_script_is_not_media(tmp_path):
    (tmp_path / "tones.sbg").write_text("x: 100+10/50\nNOW x\n+00:00:05 x\n")
    with pytest.raises(NotMediaError), open_audio(tmp_path / "tones.sbg"):
        pass


@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.m4a", "a.opus", "a.wav", "a.mka"])
def test_open_audio_reads_tags_and_expands_tilde(tmp_path, monkeypatch, name):
    with av.open(str(tmp_path / name), "w") as file:
        file.metadata.update(title="月", artist="A & B", album="Live")
        audio_stream = file.add_stream(file.default_audio_codec, SAMPLE_RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(NOISE[:, :SAMPLE_RATE], "fltp", "mono")
        frame.rate = SAMPLE_RATE
        file.mux([*audio_stream.encode(frame), *audio_stream.encode(None)])
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    with open_audio(f"~/{name}") as stream:
        assert (stream.title, stream.artist, stream.album) == ("月", "A & B", "Live")


@pytest.mark.parametrize("is_zero_filled", [False, True])
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.ac3", "ac3", {}),
        ("a.eac3", "eac3", {}),
        ("a.mpg", "mp2", {}),
        ("a.vob", "ac3", {}),
        ("a.mp2", "mp2", {}),
        ("a.mp3", "mp3", {"write_xing": "0"}),
        ("a.aac", "aac", {}),
        ("a.ts", "mp2", {}),
    ],
)
def test_stream_without_declared_duration_warns_if_it_ends_inside_frame(
    tmp_path, caplog, name, codec, options, is_zero_filled
):
    path = write_noise(tmp_path, name, codec, options=options)
    assert load(path).duration == pytest.approx(6, abs=0.1) and not caplog.text
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2 + 37].ljust(len(data) * is_zero_filled, b"\0"))
    assert load(path).duration < 3.1
    assert f"{name}: cannot be decoded past" in caplog.text


def test_mp4_without_index_is_reported_as_truncated(tmp_path):
    path = write_noise(tmp_path, "a.m4a", "aac")
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(AudioError, match=r"a\.m4a.*MP4.*truncated"):
        load(path)


@pytest.mark.parametrize("name", ["a.mp3", "a.wav", "a.flac"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (b'{"error": "forbidden"}', "JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\3\4" + bytes(99), "archive"),
        (bytes(9000), "incomplete download"),
        (b"RIFF\0\0\1\0WAVEfm", "truncated"),
    ],
    ids=["html", "json", "lfs", "zip", "zeros", "header"],
)
def test_error_identifies_content_of_non_audio_file(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(NotMediaError, match=f"{name}.*{cause}"):
        load(tmp_path / name)
