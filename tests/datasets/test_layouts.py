from dataclasses import replace

import numpy as np
import pytest
from helpers import encode_media, generate_tone, write_track, write_wav

from sepmelody import example, load, separate
from sepmelody.datasets.directory import find_stems, load_instrumentals, load_stem_directories
from sepmelody.datasets.public import load_adc2004, load_mir1k, load_mirex05, load_musdb18
from sepmelody.datasets.track import Track, split_by_singer
from sepmelody.errors import AudioError, DatasetError
from sepmelody.evaluation.dataset import DATASETS
from sepmelody.evaluation.scoring import score_estimate, score_files
from sepmelody.metrics.separation import compute_sdr
from sepmelody.separation.interface import Estimate
from sepmelody.types import Segment

STEMS = {
    name: generate_tone(1, 44_100, 2, 200 + 130 * i) / 4
    for i, name in enumerate(["drums", "bass", "other", "vocals"])
}
ACCOMPANIMENT = STEMS["drums"] + STEMS["bass"] + STEMS["other"]
MIXTURE = ACCOMPANIMENT + STEMS["vocals"]


@pytest.mark.parametrize(
    "name", [name for name in DATASETS if name not in ("synthetic", "generated_hums", "listed")]
)
def test_empty_root_error_describes_expected_layout(tmp_path, name):
    with pytest.raises(DatasetError, match=f"{tmp_path} has no (tracks|queries). Expected"):
        DATASETS[name](tmp_path)


@pytest.mark.parametrize("extra", [[], ["mixture"], ["Mixture", "accompaniment"]], ids=str)
def test_each_stem_is_counted_once(tmp_path, extra):
    for name, samples in (STEMS | dict.fromkeys(extra, ACCOMPANIMENT)).items():
        write_wav(tmp_path / "A - b" / f"{name.title()}.WAV", samples, 44_100)
    (tmp_path / "A - b" / "F0.csv").write_text("0,0\n0.5,220\n")
    (track,) = load_stem_directories(tmp_path)
    song = track.load()
    assert (track.name, track.singer, song.melody.f0_hz[1]) == ("A - b", "a", 220)
    np.testing.assert_allclose(song.mixture.numpy(), MIXTURE, atol=1e-6)


@pytest.mark.parametrize(
    "extras",
    [
        {"song": MIXTURE, "Original": MIXTURE},
        {"take 3": MIXTURE},
        {"bounce": MIXTURE / 2, "radio edit": np.tanh(MIXTURE)},
        {"preview": MIXTURE.mean(0, keepdims=True)},
        {"vocals copy": STEMS["vocals"]},
        {"band": ACCOMPANIMENT},
    ],
    ids=list,
)
def test_redundant_file_is_not_used_as_stem(tmp_path, extras):
    strings, silence = generate_tone(1, 44_100, 2, 1234) / 9, 0 * ACCOMPANIMENT
    nonstandard = {"strings": strings, "kit": STEMS["drums"], "tacet": silence}
    for name, samples in ({**STEMS, "drums": silence} | nonstandard | extras).items():
        write_wav(tmp_path / f"{name}.wav", samples, 44_100)
    (track,) = load_stem_directories(tmp_path)
    np.testing.assert_allclose(track.load().mixture.numpy(), MIXTURE + strings, atol=1e-6)


def test_vocals_and_mixture_without_accompaniment_are_rejected(tmp_path):
    write_wav(tmp_path / "vocals.wav", STEMS["vocals"])
    write_wav(tmp_path / "my tune.wav", MIXTURE)
    with pytest.raises(DatasetError, match="no accompaniment"):
        load_stem_directories(tmp_path)[0].load()


def test_streamed_scores_equal_in_memory_scores(tmp_path):
    for name, samples in STEMS.items():
        write_wav(tmp_path / "reference" / f"{name}.wav", samples, 44_100)
    vocals_path = write_wav(
        tmp_path / "estimate/vocals.wav", (STEMS["vocals"] + ACCOMPANIMENT / 9)[:, ::2], 22_050
    )
    write_wav(tmp_path / "estimate/take 3.wav", MIXTURE, 44_100)
    (track,), segments = load_stem_directories(tmp_path / "reference"), [Segment(0.2, 1)]
    stems = find_stems(vocals_path.parent.iterdir())
    actual = score_files(replace(track, load=None), stems, segments=segments)
    expected = score_estimate(track.load(), Estimate(load(vocals_path), segments=segments))
    assert actual.values == pytest.approx(expected.values, abs=1e-3) and actual.duration_s == 1
    with pytest.raises(AudioError, match=r"vocals.wav: lasts 0.50 s, but the reference lasts 1.00"):
        score_files(track, {"vocals": write_wav(vocals_path, MIXTURE, 88_200)})


def test_symlink_cycle_adds_no_track(tmp_path):
    for name in ("vocals", "bass"):
        write_wav(tmp_path / "a" / f"{name}.wav", STEMS[name])
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert [track.name for track in load_stem_directories(tmp_path)] == ["a"]


@pytest.mark.parametrize("ratio_db", [-5, 0, 5])
def test_mir1k_is_mixed_at_requested_ratio(tmp_path, ratio_db):
    write_wav(tmp_path / "Wavfile" / "amy_1_01.wav", generate_tone(0.1, channels=2) * [[1], [0.5]])
    for name, text in {
        "PitchLabel/amy_1_01.pv": "0\r\n69\r\n57.0\r\n0\r\n",
        "vocal-nonvocalLabel/amy_1_01.vocal": "0\n1\n1\n0\n",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    (track,) = load_mir1k(tmp_path, ratio_db)
    song = track.load()
    assert track.singer == "amy" and len(song.mixture.samples) == 1
    assert compute_sdr(song.vocals.numpy(), song.mixture.numpy()) == pytest.approx(
        ratio_db, abs=1e-3
    )
    assert np.corrcoef(song.vocals.numpy(), generate_tone(0.1, frequency_hz=550))[0, 1] > 0.999
    np.testing.assert_allclose(
        [song.melody.times, song.melody.f0_hz], [[0.02, 0.04, 0.06, 0.08], [0, 440, 220, 0]]
    )
    assert song.segments == [(0.03, 0.07)]


@pytest.mark.parametrize("hq", [True, False])
def test_musdb18_loads_each_split_in_both_layouts(tmp_path, hq):
    splits = {"test": "test/A - One", "train": "train/B - Two", "valid": "train/Leaf - Summerghost"}
    streams = {"mixture": MIXTURE / 2, **STEMS}  # not the sum, as in the real files
    for name in splits.values():
        if hq:
            for stem, samples in streams.items():
                write_wav(tmp_path / name / f"{stem}.wav", samples, 44_100)
        else:
            encode_media(tmp_path / f"{name}.stem.mp4", list(streams.values()), 44_100, "aac")
    for split, name in splits.items():
        (track,) = load_musdb18(tmp_path, split)
        assert track.name == name.partition("/")[2]
    song = track.load()
    assert compute_sdr(STEMS["vocals"], song.vocals.numpy()) > 15
    assert compute_sdr(streams["mixture"], song.mixture.numpy()) > 15


@pytest.mark.parametrize(
    ("load_dataset", "vocal_clip", "instrumental_clip"),
    [(load_adc2004, "pop1", "jazz1"), (load_mirex05, "train01", "train13MIDI")],
)
def test_melody_datasets_exclude_instrumental_clips(
    tmp_path, load_dataset, vocal_clip, instrumental_clip
):
    for name in (vocal_clip, instrumental_clip):
        write_wav(tmp_path / f"{name}.wav", generate_tone(0.1))
        (tmp_path / f"{name.removesuffix('MIDI')}REF.txt").write_text("0.0\t0.0\r\n0.01\t440.0\r\n")
    (track,) = load_dataset(tmp_path)
    assert track.name == vocal_clip and track.load().melody.f0_hz.tolist() == [0, 440]
    assert len(load_dataset(tmp_path, vocal_only=False)) == 2


def test_backup_directory_is_not_a_track(tmp_path):
    song = example(1)
    write_track(tmp_path / "reference", song)
    write_track(tmp_path / "saved", song)
    separate(song.mixture, model="mixture").save(tmp_path / "saved")
    assert (tmp_path / "saved" / "kept" / "vocals.wav").exists()
    assert [track.name for track in load_stem_directories(tmp_path)] == ["reference"]


@pytest.mark.parametrize("shift", [1, 1105, -4000, 30_000])
@pytest.mark.parametrize("copied", ["mixture", "quiet mixture", "vocals", "drums and keys"])
def test_time_shifted_copy_is_not_used_as_stem(tmp_path, copied, shift):
    noise = np.random.default_rng(0).normal(0, 0.05, (3, 1, 48_000)).astype(np.float32)
    vocals, drums, keys = np.pad(noise, [(0, 0), (0, 0), (4000, 0)])
    mixture = vocals + drums + keys
    copies = {"mixture": mixture, "quiet mixture": mixture / 3, "vocals": vocals}
    copy = np.pad(copies.get(copied, drums + keys), [(0, 0), (4000 + shift, 0)])[:, 4000:]
    for name, samples in {"vocals": vocals, "drums": drums, "keys": keys, "bounce": copy}.items():
        write_wav(tmp_path / f"{name}.wav", samples)
    song = load_stem_directories(tmp_path)[0].load()
    np.testing.assert_allclose(song.mixture.numpy(), mixture, atol=1e-6)


@pytest.mark.parametrize(
    "pattern", ["{}_{}", "{} {}", "{}/take {}", "{} - Song {}", "0{1} - {0} - Song", "{}_-_Song_{}"]
)
def test_split_keeps_each_singer_in_one_subset(tmp_path, pattern):
    singers = {pattern.format(name, i): name for name in ("ann", "bo", "cy") for i in range(6)}
    tracks = [Track(name, None, [tmp_path]) for name in singers]
    valid, test = ({singers[t.name] for t in split_by_singer(tracks, s)} for s in ("valid", "test"))
    assert valid and test and not valid & test


def test_split_rejects_unknown_singers_except_for_instrumentals(tmp_path):
    for name in ("Blue Moon", "Yesterday"):
        write_track(tmp_path / "songs" / name, example(1))
        write_wav(tmp_path / "music" / f"{name}.wav", generate_tone(0.1))
    with pytest.raises(DatasetError, match="singer of Blue Moon is unknown"):
        split_by_singer(load_stem_directories(tmp_path / "songs"), "valid")
    assert len(split_by_singer(load_instrumentals(tmp_path / "music"), "valid")) == 1
