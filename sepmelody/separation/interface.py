"""The separator protocols and their input and output types. See docs/separators.md."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from sepmelody.datasets.track import Song
from sepmelody.models.em import Callback, Fit
from sepmelody.prior.interface import PitchPrior
from sepmelody.settings import SAMPLE_RATE_RANGE, GridSettings, check_ranges
from sepmelody.types import Array, Audio, Melody, Note, PathName, Segment


@dataclass(frozen=True, kw_only=True)
class Needs:
    """A separator's input requirements. The default is the whole song, unconverted."""

    sample_rate: int | None = None
    channels: int | None = None  # 1 or 2
    piece_s: float | None = None  # chunk duration; the last chunk may be up to 50% longer
    context_s: float = 2.0  # overlap on each side of a chunk, trimmed from its estimate
    frame_s: float | None = None  # chunks start at multiples of this, to keep frames aligned
    thread_safe: bool = False  # whether several songs may be separated concurrently

    def __post_init__(self) -> None:
        check_ranges(self, sample_rate=SAMPLE_RATE_RANGE, channels=(1, 2), context_s=(0, 3600))
        check_ranges(self, piece_s=(0.1, math.inf), frame_s=(1e-6, 60))


def get_needs(separator: object) -> Needs:
    """Return the ``needs`` attribute of a separator, or the default."""
    function = getattr(separator, "func", separator)  # unwraps functools.partial
    needs = getattr(separator, "needs", None) or getattr(function, "needs", None)
    return needs if isinstance(needs, Needs) else Needs()


@dataclass(frozen=True, eq=False)
class Chunk:
    """An excerpt of a song, with its metadata. Annotation times are relative to the chunk."""

    mixture: Audio
    start_s: float = 0.0  # offset in the song
    name: str | None = None  # track name, if any
    path: Path | None = None  # source file, if any
    segments: Sequence[Segment] | None = None  # user-supplied vocal segments
    pitch: Melody | None = None  # user-supplied pitch track
    truth: Song | None = None  # references of the whole song, in a sweep
    callback: Callback | None = None  # runs at each EM iteration
    stems: bool = True  # whether the caller requires stems


class FrameFeatures(NamedTuple):
    """Frame-level features on the CPU, for transcription and plots."""

    grid: GridSettings
    power: Tensor  # (bins, frames): mixture power, relative to `level`
    level: float
    mask: Tensor  # (bins, frames): vocal mask
    posterior: Tensor  # (pitches + 1, frames); the last row is the unvoiced state


@dataclass(frozen=True)
class Estimate:
    """A separator's output. A missing stem is computed as the mixture minus the other stem.

    ``stems`` holds named parts: ``lead`` and ``backing_vocals`` of the vocals, and any others, such
    as ``drums``, of the accompaniment. A separator may also put ``vocals`` or ``accompaniment``
    there, and the pipeline moves them to their fields.
    """

    vocals: Audio | None = None
    accompaniment: Audio | None = None
    melody: Melody | None = None
    segments: Sequence[Segment] | None = None
    notes: Sequence[Note] | None = None
    frames: FrameFeatures | None = field(default=None, repr=False)
    fit: Fit | None = field(default=None, repr=False)  # on the device that ran EM
    stems: Mapping[str, Audio] = field(default_factory=dict)


class Separator(Protocol):
    """A callable from a mixture, on the selected device, to an estimate, stems or the vocals.

    An optional attribute ``needs`` holds its :class:`Needs`. An optional parameter ``piece``
    receives the :class:`Chunk`, and ``truth`` receives the dataset's ``Song`` (in sweeps only).
    """

    def __call__(
        self, mixture: Audio, /, *args: Any, **kwargs: Any
    ) -> Estimate | Mapping[str, Audio | Tensor | Array] | Audio | Tensor | Array: ...


class PreparedChunk(Protocol):
    """A preprocessed chunk, ready for batching."""

    @property
    def kind(self) -> Hashable | None:
        """The batch key. Chunks with equal keys may be batched; None disables batching."""

    @property
    def device_bytes(self) -> float:
        """An upper estimate of the device memory that the chunk requires."""


@runtime_checkable
class BatchSeparator[Prepared: PreparedChunk, Result](Protocol):
    """A separator in three stages, of which only the second runs, batched, on the device."""

    def prepare(self, chunk: Chunk, /) -> Prepared:
        """Preprocess a chunk, which is at the song's sample rate, on the CPU."""

    def separate_batch(
        self, batch: Sequence[Prepared], device: torch.device, /
    ) -> Sequence[Result]:
        """Return a result on the CPU for each chunk, independent of the other chunks."""

    def finish(self, prepared: Prepared, result: Result, /) -> Estimate:
        """Return the estimate, with stems in the sample rate and shape of the chunk's mixture."""


@runtime_checkable
class MelodyExtractor(Separator, BatchSeparator[Any, Any], Protocol):
    """A batch separator whose estimates always include ``melody``, ``segments`` and ``frames``.

    Its ``needs.frame_s`` must be the frame period of ``frames``.
    """

    @property
    def weights_paths(self) -> Sequence[Path]:
        """The distinct weights files that it reads."""

    def with_weights(self, path: PathName) -> Self: ...

    def optimize_for_melody(self) -> Self:
        """Return a copy that skips the computation that only stems and scores require."""

    def check_annotations(self, segments: Sequence[Segment] | None, pitch: Melody | None) -> None:
        """Log a message if user-supplied annotations are missing or out of range."""


@runtime_checkable
class SupportsLoadWeights(Protocol):
    """A separator that can load its weights before the first song."""

    def load_weights(self) -> None: ...


@runtime_checkable
class SupportsQuality(Protocol):
    """A separator with a speed and quality trade-off, one of ``settings.QUALITIES``."""

    def with_quality(self, quality: str) -> Self: ...


@runtime_checkable
class SupportsPitchPrior(Protocol):
    """A separator with a replaceable pitch prior."""

    @property
    def pitch_prior(self) -> PitchPrior: ...

    def with_pitch_prior(self, pitch_prior: PitchPrior) -> Self: ...


@runtime_checkable
class ReadsStemFiles(Protocol):
    """A separator that reads precomputed stems from the file or directory ``stems_path``."""

    @property
    def stems_path(self) -> Path: ...

    def find_vocals_file(self, name: str | None, source_path: Path | None, /) -> Path: ...
