"""The validation set shares no singer or song with the training data."""

import pytest

from sepmelody.datasets.track import Track
from sepmelody.settings import TrainSettings
from sepmelody.training.data import TrainingData, select_validation_tracks
from sepmelody.training.recordings import SourceType


def create_tracks(*names):
    return [Track(name, load=None) for name in names]


def select_names(names, initial_record=None, **settings):
    tracks = create_tracks(*names)
    return select_validation_tracks(tracks, TrainSettings(**settings), initial_record or {})


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("held_out", "expected_count"), [(0.03, 3), (0.5, 6), (0.9, 9)])
def test_split_holds_out_whole_singers(seed, held_out, expected_count):
    patterns = ["Alice - Song {}", "Bob - Song {}", "amy_{}_01", "disc {}/untitled"]
    groups = [{pattern.format(index) for index in range(3)} for pattern in patterns]
    selected = set(select_names(sorted(set().union(*groups)), held_out=held_out, seed=seed))
    assert len(selected) == expected_count
    assert all(group <= selected or not group & selected for group in groups)


@pytest.mark.parametrize("seed", range(5))
def test_split_does_not_hold_out_dominant_singer(seed):
    names = [*(f"Alice - Song {index}" for index in range(40)), "Bob - One", "Bob - Two"]
    assert select_names(names, seed=seed) == ["Bob - One", "Bob - Two"]


@pytest.mark.parametrize("seed", range(5))
def test_split_avoids_training_data_of_initial_weights(seed):
    record = {"tracks": ["demo"], "singers": ["alice"], "files": ["guitar - Bob - Other"]}
    names = ["demo", "Alice - New", "Bob - New", "Carol - New"]
    assert select_names(names, record, held_out=0.5, seed=seed) == ["Carol - New"]


@pytest.mark.parametrize(
    ("names", "record", "message"),
    [
        (["Alice - One", "Alice - Two"], {}, "one singer"),
        (["Alice - One", "Bob - Two"], {"singers": ["alice", "bob"]}, "every singer"),
    ],
)
def test_split_warns_if_no_unseen_singer_exists(caplog, names, record, message):
    assert len(select_names(names, record, held_out=0.9)) == 1
    assert message in caplog.text


def test_files_of_validation_singers_and_songs_are_skipped(tmp_path):
    skipped = ["Alice - Other", "violin - ALICE - Song", "Alice/take 1", "alice_2", "demo", "copy"]
    retained = ["Alicea - Song", "Bob - Song", "demolition"]
    for name in skipped + retained:
        (path := tmp_path / "solos" / f"{name}.wav").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    (stem_path := tmp_path / "vocals.wav").write_text("copy")
    tracks = [Track("Alice - Song", None, [stem_path]), *create_tracks("demo", "Bob - Song")]
    data = TrainingData.from_paths(tracks, {SourceType.VOCALS: [tmp_path / "solos"]})
    provenance = data.hold_out_tracks(["Alice - Song", "demo"]).provenance
    assert provenance == {"tracks": ["Bob - Song"], "singers": ["bob"], "files": retained}


def test_files_of_only_singer_are_retained(tmp_path):
    for name in ("Alice - One", "Alice - Three"):
        (tmp_path / f"{name}.wav").write_text(name)
    tracks = create_tracks("Alice - One", "Alice - Two")
    data = TrainingData.from_paths(tracks, {SourceType.VOCALS: [tmp_path]})
    assert data.hold_out_tracks(["Alice - One"]).provenance["files"] == ["Alice - Three"]
