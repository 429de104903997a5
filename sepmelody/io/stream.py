"""Audio as a validated stream of blocks, from a file or from memory."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
lazy import torch
lazy from torch import Tensor

from sepmelody.errors import AudioError
from sepmelody.settings import MAX_CHANNELS, MAX_HOURS, SAMPLE_RATE_RANGE
from sepmelody.types import Audio, to_channels_first
lazy from sepmelody.runtime.parallel import raise_if_cancelled

BLOCK_SAMPLES = 1 << 16
_MAX_AMPLITUDE = 1e10  # accepts 32-bit integers stored as floats
_IN_MEMORY_NAME = "The audio"
_GENERIC_FILE_STEMS = ("audio", "mixture", "vocals")
_HASH_STRIDE = 61

type Blocks = Iterable[Tensor]  # as a field annotation, the alias keeps the torch import lazy


class Tags(NamedTuple):
    """The metadata of an audio file."""

    title: str | None = None
    artist: str | None = None
    album: str | None = None

    def with_stem_name(self, name: str) -> Self:
        return self._replace(title=f"{self.title} ({name})" if self.title else name.capitalize())


class AudioIdentity(NamedTuple):
    """Identifies the audio from which a result was computed."""

    sample_hash: str | None = None
    path: Path | None = None


class SampleHasher:
    """Hashes a strided subset of the samples, independently of the block boundaries."""

    def __init__(self) -> None:
        self._hash, self.sample_count = hashlib.sha256(), 0

    def update(self, block: Tensor) -> None:
        offset = -self.sample_count % _HASH_STRIDE
        self._hash.update(block.numpy()[:, offset::_HASH_STRIDE].T.tobytes())
        self.sample_count += block.shape[-1]

    def hexdigest(self) -> str:
        return f"{self._hash.hexdigest()[:16]}-{self.sample_count}"


@dataclass(frozen=True)
class AudioStream:
    """A single-pass iterable of float32 (channels, samples) blocks."""

    name: str
    sample_rate: int
    channel_count: int
    blocks: Blocks
    expected_duration_s: float | None = None  # may be an estimate
    layout: str | None = None  # FFmpeg's name of the channel layout
    title: str | None = None
    artist: str | None = None
    album: str | None = None
    _hasher: SampleHasher = field(default_factory=SampleHasher, init=False)

    def __post_init__(self) -> None:
        if not 1 <= self.channel_count <= MAX_CHANNELS:
            cause = f"has {self.channel_count} channels, and the limit is {MAX_CHANNELS}"
            raise AudioError(f"{self.name}: {cause}.")
        min_rate, max_rate = SAMPLE_RATE_RANGE
        if not min_rate <= self.sample_rate <= max_rate:
            cause = f"its sample rate is {self.sample_rate} Hz, outside {min_rate} to {max_rate}"
            raise AudioError(f"{self.name}: {cause}.")
        self._check_duration(self.expected_duration_s or 0)

    @classmethod
    def from_audio(cls, audio: Audio) -> Self:
        samples = audio.samples.detach().to("cpu", torch.float32)
        blocks = samples.split(BLOCK_SAMPLES, -1)
        return cls(_IN_MEMORY_NAME, audio.sample_rate, len(samples), blocks, audio.duration)

    @property
    def path(self) -> Path | None:
        return None if self.name == _IN_MEMORY_NAME else Path(self.name)

    @property
    def song_name(self) -> str | None:
        """The file's stem, or its directory's name if the stem is generic, as in ``audio.ogg``."""
        if self.path is None:
            return None
        parent = Path(os.path.abspath(self.path)).parent.name
        is_generic = self.path.stem.lower() in _GENERIC_FILE_STEMS
        return parent if parent and is_generic else self.path.stem

    @property
    def tags(self) -> Tags:
        """The file's tags. The title defaults to ``song_name``."""
        return Tags(self.title or self.song_name, self.artist, self.album)

    @property
    def identity(self) -> AudioIdentity:
        """Valid once the stream has been read to its end."""
        return AudioIdentity(self._hasher.hexdigest(), self.path and self.path.absolute())

    def _check_duration(self, duration_s: float) -> None:
        if duration_s > MAX_HOURS * 3600:
            raise AudioError(f"{self.name}: exceeds the limit of {MAX_HOURS} hours. Split it.")

    def __iter__(self) -> Iterator[Tensor]:
        sample_count = 0
        for block in self.blocks:
            raise_if_cancelled()
            amplitudes = np.abs(block.numpy())
            if not amplitudes.max(initial=0) < _MAX_AMPLITUDE:  # also true for NaN
                index = sample_count + np.flatnonzero(~(amplitudes < _MAX_AMPLITUDE).all(0))[0]
                raise AudioError(
                    f"{self.name}: has samples that are NaN, infinite or above "
                    f"{_MAX_AMPLITUDE:g}, first at {index / self.sample_rate:.2f} s."
                )
            sample_count += block.shape[-1]
            self._check_duration(sample_count / self.sample_rate)
            self._hasher.update(block)
            yield block
        if not sample_count:
            raise AudioError(f"{self.name}: has no samples.")

    def read(self) -> Audio:
        """Concatenate all the remaining blocks."""
        return Audio(torch.cat(list(self), -1), self.sample_rate)


def to_audio(samples: Any, sample_rate: float) -> Audio:
    """Convert (samples), (channels, samples) or (samples, channels). Integers are read as PCM."""
    return Audio(to_channels_first(samples), sample_rate)  # type: ignore[arg-type]
