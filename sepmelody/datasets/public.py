"""Loaders of public datasets, each in the layout in which it is distributed."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import digits

import numpy as np
from torch.nn.functional import pad

from sepmelody.datasets.directory import load_stem_directories
from sepmelody.datasets.track import Song, Track, require_tracks
from sepmelody.dsp.pitch import hz_to_midi, midi_to_hz
from sepmelody.errors import AnnotationError, DatasetError, SettingsError
from sepmelody.io.annotations import read_melody
from sepmelody.io.decode import load
from sepmelody.io.files import has_media_suffix
from sepmelody.io.table import read_named_rows, read_table
from sepmelody.melody.segments import frames_to_segments
from sepmelody.runtime.paths import expand_user_path
from sepmelody.settings import KEY_NAME
from sepmelody.types import Array, Audio, Melody, Note, PathName

_MIR1K_HOP_S = 0.02
_MAX_CODEC_PADDING_S = 0.1
_MUSDB18_STREAMS = {"drums": 1, "bass": 2, "other": 3, "vocals": 4}
_MUSDB18_VALID = (
    "ANiMAL - Rockshow",
    "Actions - One Minute Smile",
    "Alexander Ross - Goodbye Bolero",
    "Clara Berry And Wooldog - Waltz For My Victims",
    "Fergessen - Nos Palpitants",
    "James May - On The Line",
    "Johnny Lokke - Promises & Lies",
    "Leaf - Summerghost",
    "Meaxic - Take A Step",
    "Patrick Talbot - A Reason To Leave",
    "Skelpolu - Human Mistakes",
    "Traffic Experiment - Sirens",
    "Triviul - Angelsaint",
    "Young Griffo - Pennies",
)


def load_mir1k(root: PathName, ratio_db: float = 0.0) -> list[Track]:
    """Load MIR-1K, mixed to mono at a vocals-to-accompaniment ratio of ``ratio_db``."""
    root = expand_user_path(root)
    tracks = []
    for clip in _glob_media(root / "Wavfile", "*"):
        pitch = root / "PitchLabel" / f"{clip.stem}.pv"
        activity = root / "vocal-nonvocalLabel" / f"{clip.stem}.vocal"
        tracks.append(_build_track(partial(_load_mir1k_song, ratio_db), clip, pitch, activity))
    return require_tracks(tracks, root, "MIR-1K's Wavfile/, PitchLabel/ and vocal-nonvocalLabel/")


def _load_mir1k_song(ratio_db: float, clip: Path, pitch_path: Path, activity_path: Path) -> Song:
    audio = load(clip)
    if len(audio.samples) != 2:
        raise DatasetError(f"{clip}: expected two channels, accompaniment left and vocals right.")
    accompaniment, vocals = audio.samples.split(1)
    if vocals.any() and accompaniment.any():
        vocals = vocals * (10 ** (ratio_db / 20) * accompaniment.norm() / vocals.norm())
    melody = segments = None
    if pitch_path.exists():
        times, midi = _read_mir1k_labels(pitch_path)
        melody = Melody.from_f0(times, np.where(midi > 0, midi_to_hz(midi), 0))
    if activity_path.exists():
        times, activity = _read_mir1k_labels(activity_path)
        segments = frames_to_segments(activity > 0, times, audio.duration)
    backing = {"accompaniment": Audio(accompaniment, audio.sample_rate)}
    return Song.mix(Audio(vocals, audio.sample_rate), backing, melody, segments)


def _read_mir1k_labels(path: Path) -> tuple[Array, Array]:
    values = read_table(path).parse_numbers(0)
    return _MIR1K_HOP_S * np.arange(1, len(values) + 1), values


def load_musdb18(root: PathName, split: str = "test") -> list[Track]:
    """Load MUSDB18 or MUSDB18-HQ. ``split`` is test (50 songs), train (86) or valid (14)."""
    if split not in ("test", "train", "valid"):
        raise SettingsError(f"MUSDB18 has no split {split!r}. Use test, train or valid.")
    root = expand_user_path(root)
    subset = root / ("test" if split == "test" else "train")
    tracks = [
        Track(path.name.removesuffix(".stem.mp4"), partial(_load_stem_file, path), [path])
        for path in _glob_media(subset, "*.stem.mp4")
    ]
    if not tracks and any(subset.glob("*/vocals.*")):
        tracks = [_use_mixture_file(track) for track in load_stem_directories(subset)]
    if split != "test":
        tracks = [track for track in tracks if (track.name in _MUSDB18_VALID) == (split == "valid")]
    layout = f"MUSDB18's {split} songs in {subset.name}/, as *.stem.mp4 or as directories of stems"
    return require_tracks(tracks, root, layout)


def _load_stem_file(path: Path) -> Song:
    stems = {name: load(path, stream=index) for name, index in _MUSDB18_STREAMS.items()}
    return _replace_mixture(Song.mix(stems.pop("vocals"), stems), path)


def _use_mixture_file(track: Track) -> Track:
    paths = _glob_media(track.stems["vocals"].parent, "mixture.*")
    if not paths:
        return track
    files = [*track.files, paths[0]]
    return Track(track.name, lambda: _replace_mixture(track.load(), paths[0]), files)


def _replace_mixture(song: Song, path: Path) -> Song:
    """Use the distributed mixture, as the musdb package does. It is not the sum of the stems."""
    mixture, expected = load(path, stream=0), song.mixture
    excess_s = mixture.duration - expected.duration
    if mixture.sample_rate != expected.sample_rate or abs(excess_s) > _MAX_CODEC_PADDING_S:
        raise DatasetError(f"{path}: the mixture differs from the stems in sample rate or length.")
    samples = pad(mixture.samples, (0, expected.samples.shape[-1] - mixture.samples.shape[-1]))
    return replace(song, mixture=Audio(samples, mixture.sample_rate))


def load_adc2004(root: PathName, vocal_only: bool = True) -> list[Track]:
    """Load the ISMIR 2004 melody set. ``vocal_only`` excludes its jazz and midi clips."""
    tracks = _load_melody_tracks(root, "ADC2004", r"(jazz|midi)\d+" if vocal_only else None)
    return [replace(track, performer=f"adc2004 {track.name.rstrip(digits)}") for track in tracks]


def load_mirex05(root: PathName, vocal_only: bool = True) -> list[Track]:
    """Load the MIREX 2005 training set. ``vocal_only`` excludes clips 10 to 13."""
    return _load_melody_tracks(root, "MIREX05", r"train1[0-3]" if vocal_only else None)


def _load_melody_tracks(root: PathName, title: str, exclude_pattern: str | None) -> list[Track]:
    root = expand_user_path(root)
    tracks = []
    for clip in _glob_media(root, "*"):
        name = clip.stem.removesuffix("MIDI")
        candidates = (root / f"{prefix}REF.txt" for prefix in (clip.stem, name))
        f0_path = next(filter(Path.exists, candidates), None)
        if f0_path and not (exclude_pattern and re.fullmatch(exclude_pattern, name)):
            tracks.append(Track(name, partial(_load_melody_song, clip, f0_path), [clip, f0_path]))
    return require_tracks(tracks, root, f"{title}'s clips, each NAME.wav with its NAMEREF.txt")


def _load_melody_song(clip: Path, f0_path: Path) -> Song:
    return Song(load(clip), melody=read_melody(f0_path))


def load_vocadito(root: PathName, annotator: int = 1) -> list[Track]:
    """Load vocadito (Bittner et al., 2021), with the notes of ``annotator`` 1 or 2."""
    root = expand_user_path(root)
    tracks = []
    files = {path.name: path for path in sorted(root.rglob("vocadito_*"))}
    for clip in filter(has_media_suffix, files.values()):
        f0_path = files.get(f"{clip.stem}_f0.csv")
        notes_path = files.get(f"{clip.stem}_notesA{annotator}.csv")
        if f0_path and notes_path:
            tracks.append(_build_track(_load_vocadito_song, clip, f0_path, notes_path))
    layout = f"vocadito_N.wav, vocadito_N_f0.csv and vocadito_N_notesA{annotator}.csv, at any depth"
    return require_tracks(tracks, root, layout)


def _load_vocadito_song(clip: Path, f0_path: Path, notes_path: Path) -> Song:
    onsets, f0_hz, durations = map(read_table(notes_path).parse_numbers, range(3))
    rows = np.column_stack([onsets, onsets + durations, hz_to_midi(f0_hz)])
    return replace(_load_melody_song(clip, f0_path), notes=list(map(Note._make, rows.tolist())))


def load_gtzan(root: PathName) -> list[Track]:
    """Load GTZAN (Tzanetakis and Cook, 2002) with beat, downbeat, tempo and key annotations.

    Each clip needs a ``NAME.beats`` file. Tempo and key are read from an optional ``labels.csv``.
    """
    root = expand_user_path(root)
    tracks = [
        _build_track(_load_gtzan_song, clip, clip.with_suffix(".beats"), root / "labels.csv")
        for clip in _glob_media(root, "**/*")
        if clip.with_suffix(".beats").exists()
    ]
    return require_tracks(tracks, root, "audio files, each with its NAME.beats")


def _load_gtzan_song(clip: Path, beats_path: Path, labels_path: Path) -> Song:
    table = read_table(beats_path)
    beats, positions = table.parse_numbers(0), table.parse_numbers(1, missing=0)
    if (unordered_rows := np.flatnonzero(np.diff(beats, prepend=0) < 0)).size:
        raise table.make_error(unordered_rows[0], "the beats must be in order, from 0 s")
    rows = read_named_rows(labels_path, "name", "tempo_bpm", "key") if labels_path.exists() else []
    row = next((row for row in rows if row["name"].lower() == clip.stem.lower()), None)
    tempo, key = (row.get("tempo_bpm", ""), row.get("key")) if row else ("", None)
    location = f"{labels_path}: {clip.stem}"
    if key and not KEY_NAME.fullmatch(key):
        raise AnnotationError(f"{location} has the key {key!r}. Use a name such as F# minor.")
    bpm = float(tempo.replace(",", ".")) if re.fullmatch(r"\d+[.,]?\d*", tempo) else None
    if tempo and not bpm:
        raise AnnotationError(f"{location} has the tempo {tempo!r}. Use a positive number.")
    downbeats = beats[positions == 1] if positions.any() else None
    return Song(load(clip), beats=beats, downbeats=downbeats, tempo=bpm, key=key or None)


def _build_track(load_song: Callable[..., Song], *paths: Path) -> Track:
    return Track(paths[0].stem, partial(load_song, *paths), list(filter(Path.exists, paths)))


def _glob_media(directory: Path, pattern: str) -> list[Path]:
    return sorted(filter(has_media_suffix, directory.glob(pattern)))
