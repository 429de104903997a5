"""Output directories and exports of earlier releases, and directories that lost their manifest.

Format 1 (release 0.1.0) has no manifest, only an empty marker file whose name ends in a hash of
the song's absolute path. Format 2 has a manifest without groups, and lists exports separately.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sepmelody.errors import AudioError
from sepmelody.runtime.hashing import hash_file
from sepmelody.types import Audio
lazy from sepmelody.dsp.blocks import SampleQueue
lazy from sepmelody.dsp.resample import resample
lazy from sepmelody.io.decode import load, open_audio

V1_MARKER_PREFIX = ".sepmelody-v1-"
V1_EXPORT_DIRECTORY = ".sepmelody-exports"
_STEMS = ("vocals", "accompaniment")
_FORMATS = ("wav", "flac", "mp3", "m4a")
_V1_NAMES = [
    *(f"{stem}.{format}" for stem in _STEMS for format in _FORMATS),
    *"melody.csv segments.txt picture.png notes.csv melody.mid score.musicxml score.svg".split(),
    *("score-a4.html", "score-letter.html"),
]
_V2_NAMES = [
    *_V1_NAMES,
    *(f"backing.{format}" for format in _FORMATS),
    *"player.html analysis.json chords.lab words.csv lyrics.lrc ultrastar.txt".split(),
    *("score-a4.pdf", "score-letter.pdf"),
]
_MIN_CORRELATION = 0.95  # accepts a lossy copy of the song


def convert_v2_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert the JSON of a format 2 manifest to format 3."""
    files = {}
    for name, entry in stored["files"].items():
        group, result_hash = _infer_group(name), entry["basis"]
        files[name] = {
            "group": group,
            "file_hash": entry["digest"],
            "song_hash": entry["song"],
            "result_hash": result_hash,
            "vocals_hash": result_hash.split()[0] if result_hash and group == "stems" else None,
        }
    keys = {"absolute_path": "absolute", "relative_path": "relative", "file_hash": "digest"}
    source = stored["source"] and {new: stored["source"][old] for new, old in keys.items()}
    return {"source": source, "files": files}


def _infer_group(name: str) -> str:
    if (stem := Path(name).stem) in (*_STEMS, "segments", "picture", "player"):
        return "stems"
    return stem if stem in ("backing", "mixture") or name == "melody.csv" else "score"


def find_untracked_outputs(directory: Path) -> dict[str, str]:
    """Return the group of each output name, if ``directory`` evidently contains outputs."""
    with suppress(OSError), (directory / "melody.csv").open("rb") as file:
        names = {name for name in _V2_NAMES if (directory / name).is_file()}
        has_header = file.readline(99).startswith(b"time_s,f0_hz,voiced,confidence")
        if has_header and names & {"segments.txt", "score.musicxml"}:
            return {name: _infer_group(name) for name in sorted(names)}
    return {}


def read_v1_export_hashes(directory: Path) -> dict[str, tuple[str | None, str]]:
    """Return the previous and the current hash of each export, shortened as ``hash_file`` does."""
    hashes = {}
    for path in (directory / V1_EXPORT_DIRECTORY).glob("*"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            previous, current = json.loads(path.read_bytes())["sha256"]
            hashes[path.name] = (previous and previous[:16], current[:16])
    return hashes


def find_v1_markers(directory: Path) -> list[Path]:
    return list(directory.glob(f"{V1_MARKER_PREFIX}*"))


def matches_v1_source(directory: Path, source_path: Path) -> bool:
    """Match a format 1 directory to ``source_path`` by its marker or, after a move, its stems."""
    path_hash = hashlib.sha256(os.fsencode(source_path.resolve())).hexdigest()[:24]
    if (directory / f"{V1_MARKER_PREFIX}{path_hash}") in (markers := find_v1_markers(directory)):
        return True
    return bool(markers) and _has_exact_stems(directory, source_path)


def infer_v1_entries(
    directory: Path, source_path: Path | None, song_hash: str | None, newer_names: Iterable[str]
) -> dict[str, tuple[str, str | None, str | None]]:
    """Return (group, file hash, song hash) for each file of a format 1 directory, None if unknown.

    Only WAV stems that sum to ``source_path`` are known to be unmodified. A file belongs to
    ``song_hash`` if the stems do, or if it is newer than ``source_path``. ``newer_names`` are
    the files that later releases have added.
    """
    names = [name for name in (*_V1_NAMES, *newer_names) if (directory / name).is_file()]
    if source_path is None or not source_path.exists():
        return {name: (_infer_group(name), None, None) for name in names}
    has_exact_stems, source_stat = _has_exact_stems(directory, source_path), source_path.stat()
    source_time = max(source_stat.st_mtime, source_stat.st_ctime)
    entries = {}
    for path in map(directory.joinpath, names):
        is_unmodified = has_exact_stems and path.stem in _STEMS and path.suffix == ".wav"
        is_current = has_exact_stems or path.stat().st_mtime > source_time
        file_hash = hash_file(path) if is_unmodified else None
        entries[path.name] = (_infer_group(path.name), file_hash, song_hash if is_current else None)
    return entries


def has_stems_of_other_audio(directory: Path, mixture: Audio) -> bool:
    """Return whether ``directory`` has both stems, and their sum is uncorrelated with ``mixture``.

    The separated song may have been a lossy copy of ``mixture``, at another level or sample rate.
    """
    paths = [next(directory.glob(f"{stem}.*"), None) for stem in _STEMS]
    if not all(paths):
        return False
    signals = [*(resample(load(path), mixture.sample_rate) for path in paths if path), mixture]
    length = min(audio.samples.shape[-1] for audio in signals)
    vocals, accompaniment, reference = (audio.samples[:, :length].mean(0) for audio in signals)
    stem_sum = vocals + accompaniment
    return bool(stem_sum @ reference < _MIN_CORRELATION * stem_sum.norm() * reference.norm())


def _has_exact_stems(directory: Path, source_path: Path) -> bool:
    """Return whether the WAV stems in ``directory`` sum to the samples of ``source_path``."""
    try:
        with (
            open_audio(source_path) as source,
            open_audio(directory / "vocals.wav") as vocals,
            open_audio(directory / "accompaniment.wav") as accompaniment,
        ):
            queues = [SampleQueue(stem, stem.channel_count) for stem in (vocals, accompaniment)]
            for block in source:
                first, second = (queue.read(block.shape[-1]) for queue in queues)
                same_shape = first.shape == second.shape == block.shape
                if not (same_shape and block.allclose(first + second, atol=1e-6)):
                    return False
            return not any(queue.peek(1).numel() for queue in queues)
    except AudioError:
        return False
