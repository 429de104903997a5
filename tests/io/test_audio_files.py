import base64
import os
import re

import av
import numpy as np
import pytest
import soundfile
import torch
from helpers import encode, python, tone, write_wav
from scipy.signal import correlate, lfilter

from sepmelody import Audio, load
from sepmelody.errors import AudioError, NotMediaError, OutputError
from sepmelody.io.decode import open_audio
from sepmelody.io.encode import StemWriter, save_audio, write_stems
from sepmelody.io.stream import Tags, stream_of
from sepmelody.io.tensors import load_tensors, save_tensors
from sepmelody.metrics.separation import plain_sdr

CODECS = {
    "a.flac": "flac",
    "a.mp3": "libmp3lame",
    "a.m4a": "aac",
    "alac.m4a": "alac",
    "a.opus": "libopus",
    "a.aiff": "pcm_s16be",
    "a.webm": "libopus",
    "a.mka": "flac",
    "a.wav": "pcm_s24le",
}


@pytest.mark.parametrize(
    "subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"]
)
@pytest.mark.parametrize("channels", [1, 2, 6, 8])
def test_wav_of_any_depth_agrees_with_libsndfile(tmp_path, subtype, channels):
    path = write_wav(tmp_path / "a.wav", tone(0.1, channels=channels), subtype=subtype)
    np.testing.assert_allclose(
        load(path).numpy(), soundfile.read(path, always_2d=True)[0].T, atol=1e-7
    )


@pytest.mark.parametrize("name", CODECS)
def test_codecs_keep_the_length_and_the_time(tmp_path, name):
    samples = tone(2.003, 48_000, 2)
    found = load(encode(tmp_path / name, [samples], 48_000, CODECS[name])).numpy()
    assert found.shape == samples.shape
    assert plain_sdr(samples, found) > 15


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "aac"), ("a.mkv", "flac")])
def test_a_videos_sound_may_end_before_its_picture(tmp_path, name, codec):
    path = encode(tmp_path / name, [tone(1, 48_000)], 48_000, codec, video_s=4)
    assert load(path).duration == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    "name",
    ["歌, [live]: v1.2 .WAV", "http:x.wav", "100%d.wav", os.fsdecode(b"\xe9.wav")],
    ids=ascii,
)
def test_any_name_opens(tmp_path, name, monkeypatch):
    write_wav(tmp_path / name, tone(0.1))
    monkeypatch.chdir(tmp_path)
    assert load(name).duration == 0.1


def test_broken_tags_are_ignored(tmp_path):
    path = encode(tmp_path / "a.mp3", [tone(1)], 16_000, "libmp3lame")
    path.write_bytes(path.read_bytes() + b"TAG" + b"\xff\xfe" * 62 + b"\0")
    assert load(path).duration == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "m4a"])
def test_bytes_that_are_not_utf8_are_dropped_from_tags(tmp_path, kind):
    path, audio = tmp_path / f"a.{kind}", Audio(tone(1), 16_000)
    with StemWriter([path], kind, stream_of(audio), path, [Tags("月 <??>")]) as writer:
        writer.add([audio.samples])
    path.write_bytes(path.read_bytes().replace(b"<??>", b"<\xe9\xff>", 1))
    with open_audio(path) as stream:
        assert (stream.title, stream.read().duration) == ("月 <>", 1)


@pytest.mark.parametrize("name", [name for name in CODECS if name != "a.opus"])
def test_a_cut_off_file_is_named(tmp_path, name):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 6 * 48_000)).astype(np.float32)
    options = {"movflags": "faststart"} if name.endswith("m4a") else {}
    path = encode(tmp_path / name, [noise], 48_000, CODECS[name], options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(AudioError, match=f"{name}.*cut off"):
        load(path)


def test_an_estimated_length_is_not_held_against_a_file(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 32_000)).astype(np.float32)
    quiet_first = np.concatenate([np.zeros((1, 96_000), np.float32), noise], 1)
    path = encode(tmp_path / "a.aac", [quiet_first], 16_000, "aac")
    assert load(path).duration == pytest.approx(8, abs=0.15)


def test_a_wav_written_to_a_pipe_has_no_declared_length(tmp_path):
    path = write_wav(tmp_path / "a.wav", tone(1), subtype="PCM_16")
    data = bytearray(path.read_bytes())
    data[4:8] = data[40:44] = b"\xff" * 4
    path.write_bytes(data)
    assert load(path).duration == 1


def test_joined_files_keep_every_sample_and_the_first_rate(tmp_path):
    parts = [
        encode(tmp_path / f"{rate}.mp3", [tone(2, rate, channels)], rate, "libmp3lame")
        for rate, channels in [(44_100, 2), (32_000, 1)]
    ]
    (tmp_path / "both.mp3").write_bytes(b"".join(part.read_bytes() for part in parts))
    found = load(tmp_path / "both.mp3")
    assert (found.sample_rate, len(found.samples)) == (44_100, 2)
    assert found.duration == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize("content", [b"", b"some words\n" * 500, bytes(range(256)) * 50])
@pytest.mark.parametrize("name", ["a.txt", "a.mp3", "a.flac"])
def test_what_is_not_media_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(NotMediaError, match=name):
        load(tmp_path / name)


def test_nans_are_named_with_their_time(tmp_path):
    samples = tone(6)
    samples[0, 80_000] = np.nan
    with pytest.raises(AudioError, match=r"a\.wav.*NaN.*5\.00 s"):
        load(write_wav(tmp_path / "a.wav", samples))


def test_limits_are_refused_from_the_header(tmp_path):
    with pytest.raises(AudioError, match="17 channels"):
        load(write_wav(tmp_path / "wide.wav", np.zeros((17, 100))))
    path = write_wav(tmp_path / "long.wav", tone(1, 8000), 8000, "PCM_16")
    data = bytearray(path.read_bytes())
    data[40:44] = (13 * 3600 * 16_000).to_bytes(4, "little")
    path.write_bytes(data)
    with pytest.raises(AudioError, match="12 hours"):
        load(path)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "m4a"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44_100, 2), (192_000, 6), (48_000, 3)])
def test_every_format_is_written_without_clipping(tmp_path, kind, rate, channels):
    square = Audio(torch.from_numpy(1.7 * np.sign(tone(0.5, rate, channels))), rate)
    paths = [tmp_path / f"{name}.{kind}" for name in "ab"]
    gain = write_stems(paths, [(square.samples, square.samples / 4)], stream_of(square))
    loud, quiet = map(load, paths)
    assert sorted(tmp_path.iterdir()) == paths
    assert loud.duration == pytest.approx(0.5, abs=1e-3)
    assert quiet.samples.std() / loud.samples.std() == pytest.approx(0.25, rel=0.05)
    if kind == "wav":
        assert gain == 1 and np.array_equal(
            soundfile.read(paths[0], always_2d=True)[0].T, square.numpy()
        )
    else:
        assert gain < 1 / 1.7 and loud.samples.abs().max() <= 1
    if kind == "flac":
        torch.testing.assert_close(loud.samples, square.samples * gain, atol=1e-6, rtol=0)


def generate_lowpass_noise(sample_count, channel_count):
    noise = np.random.default_rng(0).standard_normal((channel_count, sample_count))
    return np.float32(lfilter([0.02], [1, -0.98], noise))


@pytest.mark.parametrize("channel_count", [1, 2])
@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 24_000, 44_100, 48_000])
def test_mp3_keeps_length_and_alignment(tmp_path, rate, channel_count):
    """av 19.2's encoder delays rates up to 24 kHz, and fails to flush stereo at 44.1 kHz."""
    samples = generate_lowpass_noise(rate, channel_count)
    save_audio(tmp_path / "a.mp3", Audio(samples, rate))
    decoded = load(tmp_path / "a.mp3").numpy()
    assert decoded.shape == samples.shape
    assert correlate(decoded[0], samples[0]).argmax() == rate - 1
    assert plain_sdr(samples, decoded) > 15


@pytest.mark.parametrize(
    ("rate", "channel_count", "expected"),
    [(44_100, 2, 256_000), (44_100, 1, 128_000), (16_000, 1, 64_000), (8000, 1, 32_000)],
)
def test_mp3_bit_rate_follows_sample_rate_and_channel_count(
    tmp_path, rate, channel_count, expected
):
    save_audio(tmp_path / "a.mp3", Audio(tone(1, rate, channel_count), rate))
    with av.open(str(tmp_path / "a.mp3")) as container:
        assert container.streams.audio[0].cctx.bit_rate == expected


def test_the_player_encodes_lowpass_stereo_noise(tmp_path):
    """av 19.2's encoder fails to flush this signal."""
    samples = generate_lowpass_noise(3 * 44_100, 2)
    html = Audio(samples, 44_100)._repr_html_()
    (tmp_path / "a.mp3").write_bytes(base64.b64decode(re.search(r'base64,([^"]+)', html)[1]))
    assert plain_sdr(samples, load(tmp_path / "a.mp3").numpy()) > 15


def test_aac_encodes_16_khz_mono_that_starts_with_silence(tmp_path):
    """av 19.2's default coder never returns, so this runs in a subprocess with a timeout."""
    samples = np.pad(tone(2), [(0, 0), (48_000, 0)])
    write_wav(tmp_path / "a.wav", samples)
    script = """
from sepmelody import load
from sepmelody.io.encode import save_audio
save_audio("a.m4a", load("a.wav"))
"""
    python("-c", script, cwd=tmp_path, timeout=120, check=True)
    assert plain_sdr(samples, load(tmp_path / "a.m4a").numpy()) > 15


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path, audio = tmp_path / "a.wav", Audio(torch.from_numpy(tone(0.1)), 16_000)
    save_audio(path, audio)

    def blocks():
        yield [audio.samples * 0]
        raise OSError(28, "No space left on device")

    with pytest.raises(OutputError, match=r"a\.wav: No space"):
        write_stems([path], blocks(), stream_of(audio))
    assert list(tmp_path.iterdir()) == [path] and torch.equal(load(path).samples, audio.samples)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads on Linux")
def test_codecs_leave_no_threads_for_a_forked_child_to_wait_for(tmp_path):
    script = """
import gc, os, sys, torch
from sepmelody import Audio, load
from sepmelody.io.encode import save_audio
gc.disable()
audio = Audio(torch.zeros(2, 4000), 16_000)
before = os.listdir("/proc/self/task")
for kind in ("wav", "flac", "mp3", "m4a"):
    save_audio(f"a.{kind}", audio)
    load(f"a.{kind}")
print(len(os.listdir("/proc/self/task")) - len(before))
"""
    assert python("-c", script, cwd=tmp_path).stdout == "0\n"


def test_tensors_are_saved_and_loaded_under_a_tilde(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    save_tensors("~/fit", "fit", 1, {}, {"rank": 4})
    assert load_tensors("~/fit", "fit", 1) == ({}, {"rank": 4})
