"""The items that dataset loaders return, their references, and the validation/test split."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from sepmelody.errors import DatasetError, SettingsError
from sepmelody.io.stream import BLOCK_SAMPLES
from sepmelody.melody.monophonic import downmix_to_mono, label_monophonic_pitch
from sepmelody.melody.segments import frames_to_segments
from sepmelody.runtime.hashing import hash_json
from sepmelody.types import Array, Audio, Melody, Note, Segment

_HOP_S = 0.02
_ACTIVITY_THRESHOLD = 1e-3  # relative to the 95th percentile of frame power
_HASH_MIDPOINT = "8"  # half of all hexadecimal digests sort below this
_MIR1K_SINGERS = (
    "abjones amy ani annar ariel bobon bug davidson fdps geniusturtle heycat jmzen kenshin khair "
    "leon stool tammy titon yifen"
).split()


@dataclass(frozen=True)
class Song:
    """A mixture with whichever references the dataset provides."""

    mixture: Audio
    vocals: Audio | None = None
    accompaniment: Audio | None = None
    backing: Mapping[str, Audio] = field(default_factory=dict)  # the accompaniment's stems
    melody: Melody | None = None
    segments: Sequence[Segment] | None = None
    notes: Sequence[Note] | None = None
    loose_notes: bool = False  # only pitch classes and approximate onsets are reliable
    lead: Audio | None = None  # the lead vocals, if `vocals` includes backing vocals
    lines: Sequence[Sequence[Note]] | None = None  # `notes`, grouped by lyric line
    words: Sequence[Sequence[tuple[float, str]]] | None = None  # (onset_s, word), by lyric line
    beats: Array | None = None  # in seconds
    downbeats: Array | None = None
    tempo: float | None = None  # in beats per minute
    key: str | None = None  # such as "F# minor"
    # Parts of the accompaniment that are scored but not mixed, if `backing` holds only their sum.
    instruments: Mapping[str, Audio] = field(default_factory=dict)

    @classmethod
    def mix(
        cls,
        vocals: Audio,
        backing: Mapping[str, Audio],
        melody: Melody | None = None,
        segments: Sequence[Segment] | None = None,
    ) -> Self:
        """Sum the stems, zero-padding short ones and broadcasting mono ones to all channels."""
        stems = [vocals, *backing.values()]
        channel_counts = {len(stem.samples) for stem in stems}
        if len({stem.sample_rate for stem in stems}) > 1 or len(channel_counts - {1}) > 1:
            raise DatasetError(f"The stems differ in sample rate or channel count: {stems}.")
        sample_count = max(stem.samples.shape[-1] for stem in stems)

        def conform_shape(samples: Tensor) -> Tensor:
            padding = sample_count - samples.shape[-1]
            padded = pad(samples, (0, padding)) if padding else samples
            return padded.expand(max(channel_counts), -1)

        vocal_samples, *backing_samples = (conform_shape(stem.samples) for stem in stems)
        backing_sum = sum(backing_samples[1:], backing_samples[0])
        mixture, vocals, accompaniment = (
            Audio(samples, vocals.sample_rate)
            for samples in (vocal_samples + backing_sum, vocal_samples, backing_sum)
        )
        return cls(mixture, vocals, accompaniment, backing, melody, segments)


@dataclass(frozen=True)
class Track:
    """A named song that is loaded on demand."""

    name: str
    load: Callable[[], Song]
    files: Sequence[Path] = ()  # every file that `load` reads; hashed to detect changes
    # If set, the song consists of these stems (see `find_stems`), and is scored by streaming them.
    stems: Mapping[str, Path] = field(default_factory=dict)
    pitch_file: Path | None = None
    performer: str | None = None  # overrides the singer that is parsed from `name`
    has_vocals: bool = True

    @property
    def title(self) -> str:
        """The last path component of ``name``."""
        return self.name.rpartition("/")[2]

    @property
    def singer(self) -> str | None:
        """The singer, if ``name`` follows MUSDB18's "Artist - Title" or MIR-1K's "amy_1"."""
        if self.performer is not None:
            return self.performer
        title = re.sub(r"^\d+[ _]*[-.][ _]*", "", self.title.lower())  # a track number
        artist, *rest = re.split(r"[ _][-\N{EN DASH}\N{EM DASH}][ _]", title)
        if rest:
            return artist.replace("_", " ")
        prefix = artist.partition("_")[0]
        return prefix if prefix in _MIR1K_SINGERS else None


def require_tracks(tracks: list[Track], root: Path, layout: str) -> list[Track]:
    """Return ``tracks``, or raise an error that describes the expected ``layout`` of ``root``."""
    if not tracks:
        cause = "has no tracks" if root.is_dir() else "is not a directory"
        raise DatasetError(f"{root} {cause}. Expected {layout}.")
    return tracks


def split_by_singer(items: Sequence[Any], split: str) -> list[Any]:
    """Return the ``valid`` or ``test`` subset of tracks or queries. Their singers are disjoint.

    A hash of the singer's name selects the subset, so adding items does not change existing
    assignments. If a subset would be empty, it gets the singer whose hash is nearest to it.
    """
    if split not in ("valid", "test"):
        raise SettingsError(f"dataset.split is {split!r}. Use valid, test or null.")
    keys = list(map(_get_split_key, items))
    hashes = list(map(hash_json, keys))
    unique_hashes = sorted(set(hashes))
    if len(unique_hashes) < 2:
        raise DatasetError(f"The dataset has one singer, {keys[0]}, so it cannot be split.")
    threshold = min(max(_HASH_MIDPOINT, unique_hashes[1]), unique_hashes[-1])
    pairs = zip(items, hashes, strict=True)
    return [item for item, digest in pairs if (digest >= threshold) == (split == "test")]


def _get_split_key(item: Any) -> str:
    """Return the singer, the parent directory, or the prefix of a name such as "alice_2"."""
    if key := getattr(item, "singer", None) or item.name.rpartition("/")[0]:
        return key
    if not item.files or not getattr(item, "has_vocals", True):  # synthetic or instrumental
        return item.name
    if match := re.match(r"([^\W\d_]+)[ _-]\d", item.name):
        return match[1].lower()
    raise DatasetError(
        f"The singer of {item.name} is unknown, so a split could put one singer in both subsets. "
        'Name each track "Singer - Title", or put it in a subdirectory per singer.'
    )


class VocalActivityDetector:
    """Energy-based vocal activity detection on consecutive blocks of an isolated vocal stem."""

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate, self._hop = sample_rate, round(_HOP_S * sample_rate)
        self._frame_powers: list[Array] = []
        self._remainder = np.zeros(0, np.float32)

    def add_block(self, block: Array) -> None:
        """Append a block of shape (channels, samples)."""
        power = np.append(self._remainder, np.square(block).sum(0))
        framed_length = len(power) // self._hop * self._hop
        self._frame_powers.append(power[:framed_length].reshape(-1, self._hop).mean(1))
        self._remainder = power[framed_length:]

    def compute_segments(self) -> Sequence[Segment]:
        """Return the intervals whose power is within 30 dB of its 95th percentile."""
        power = np.concatenate(self._frame_powers)
        duration_s = (len(power) * self._hop + len(self._remainder)) / self._sample_rate
        power = np.append(power, self._remainder.mean()) if len(self._remainder) else power
        times = (np.arange(len(power)) + 0.5) * self._hop / self._sample_rate
        is_active = power > _ACTIVITY_THRESHOLD * np.percentile(power, 95)
        return frames_to_segments(is_active, times, duration_s)


def get_reference_segments(song: Song) -> Sequence[Segment] | None:
    """Return the annotated vocal segments, or derive them from the vocal stem or the melody."""
    if song.segments is not None:
        return song.segments
    if song.vocals is not None:
        detector = VocalActivityDetector(song.vocals.sample_rate)
        for block in song.vocals.samples.split(BLOCK_SAMPLES, -1):
            detector.add_block(block.numpy())
        return detector.compute_segments()
    if song.melody is not None:
        return frames_to_segments(song.melody.voiced, song.melody.times, song.mixture.duration)
    return None


def get_reference_melody(song: Song) -> Melody | None:
    """Return the annotated melody, or track the pitch of the isolated lead vocals."""
    if song.melody is not None or song.vocals is None:
        return song.melody
    sample_rate = song.vocals.sample_rate
    hop = round(_HOP_S * sample_rate)
    lead_vocals = downmix_to_mono((song.lead or song.vocals).numpy())
    f0_hz = label_monophonic_pitch(lead_vocals, sample_rate, hop)
    return Melody.from_f0(np.arange(len(f0_hz)) * hop / sample_rate, f0_hz)
