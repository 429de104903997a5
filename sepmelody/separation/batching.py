"""Conversion between chunks and the padded batches of clips that the model processes."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sepmelody.dsp.clips import Clips
from sepmelody.melody.segments import segments_to_frames
from sepmelody.models import Fit
from sepmelody.separation.band_split import BandSplit, extrapolate_high_band_mask, split_bands
from sepmelody.separation.interface import Chunk, FrameFeatures
from sepmelody.settings import GridSettings

_DEVICE_BYTES_PER_FRAME = 200_000  # per channel


class Refiner(Protocol):
    """Corrects the phase and magnitude of masked vocals (batch, channels, samples)."""

    def __call__(self, clips: Clips, vocals: Tensor, /) -> Tensor: ...


@runtime_checkable
class SupportsHighBand(Protocol):
    """A refiner that also corrects the merged vocals (channels, samples), on any device."""

    def refine_high_band(
        self, mixture: Tensor, vocals: Tensor, sample_rate: int, device: torch.device
    ) -> Tensor: ...


class MaskEstimate(NamedTuple):
    """The model's output for a batch of clips."""

    mask: Tensor  # (batch, bins, frames): vocal mask
    posterior: Tensor  # (batch, pitches + 1, frames); the last row is the unvoiced state
    vocal: Tensor  # (batch, frames): vocal activity
    fit: Fit | None = None  # None if EM did not run
    high_band_mask: Tensor | None = None  # (batch, HIGH_BAND_COUNT, frames)
    refine: Refiner | None = None  # to be applied to the masked vocals


class PreparedClip(NamedTuple):
    """A chunk at the model's sample rate, with the user's annotations as frame labels."""

    chunk: Chunk
    bands: BandSplit
    frame_count: int
    known_f0: Tensor | None
    vocal: Tensor | None

    @property
    def kind(self) -> Hashable | None:
        """The batch key: clips must have the same channel count, inputs and outputs."""
        is_missing = (value is None for value in (self.known_f0, self.vocal, self.bands.high_band))
        key = (len(self.bands.low_band), self.chunk.stems, *is_missing)
        return None if self.chunk.callback else key

    @property
    def device_bytes(self) -> float:
        return _DEVICE_BYTES_PER_FRAME * self.frame_count * max(len(self.bands.low_band), 2)


class ClipResult(NamedTuple):
    """One clip's part of the batch output, without padding. Only ``fit`` is on ``device``."""

    frames: FrameFeatures
    fit: Fit | None
    vocal: Tensor
    band_estimates: tuple[Tensor, Tensor] | None  # low-band vocals and high-band mask
    refiner: Refiner | None
    device: torch.device


def prepare_clip(chunk: Chunk, grid: GridSettings) -> PreparedClip:
    bands = split_bands(chunk.mixture, grid, with_high_band=chunk.stems)
    times = np.arange(bands.low_band.shape[-1] // grid.hop + 1) / grid.frame_rate
    known_f0 = None if chunk.pitch is None else torch.tensor(chunk.pitch.at(times)).float()
    segments = chunk.segments
    vocal = None if segments is None else torch.tensor(segments_to_frames(segments, times))
    return PreparedClip(chunk, bands, len(times), known_f0, vocal)


def collate_clips(
    batch: Sequence[PreparedClip], grid: GridSettings, device: torch.device, *, padded: bool = True
) -> tuple[Clips, Tensor | None]:
    """Return a zero-padded batch on ``device``, and the user's vocal activity labels, if any.

    ``padded=False`` requires clips of one length, and skips the masking of the padding.
    """

    def stack_rows(rows: Sequence[Tensor]) -> Tensor:
        if len(rows) == 1:
            return rows[0].to(device)[None]
        max_length = max(row.shape[-1] for row in rows)
        return torch.stack([pad(row.to(device), (0, max_length - row.shape[-1])) for row in rows])

    # Clips with the same batch key have the same optional inputs.
    columns = zip(*((c.known_f0, c.bands.high_band, c.vocal) for c in batch), strict=True)
    known_f0, high_band, vocal = (None if rows[0] is None else stack_rows(rows) for rows in columns)
    audio = [clip.bands.low_band for clip in batch]
    lengths = torch.tensor([row.shape[-1] for row in audio]) if padded and len(batch) > 1 else None
    return Clips.of(stack_rows(audio), grid, lengths, known_f0, high_band), vocal


def split_batch(
    batch: Sequence[PreparedClip], clips: Clips, estimate: MaskEstimate, vocals: Tensor | None
) -> list[ClipResult]:
    """Copy the batch output to the CPU, and split it by clip."""
    stems = None
    if vocals is not None:
        stems = vocals.cpu(), compute_high_band_mask(clips, estimate).cpu()
    levels = compute_mean_power(clips).tolist()
    power, mask, posterior, vocal = (values.cpu() for values in (clips.power, *estimate[:3]))
    device = clips.audio.device
    results = []
    for row, clip in enumerate(batch):
        index = (row, ..., slice(clip.frame_count))
        fit = estimate.fit
        if fit is not None and len(batch) > 1:
            fit = fit.select_clip(row, clip.frame_count)
        frames = FrameFeatures(clips.grid, power[index], levels[row], mask[index], posterior[index])
        bands = stems and (stems[0][row, :, : clip.bands.low_band.shape[-1]], stems[1][index])
        results.append(ClipResult(frames, fit, vocal[index], bands, estimate.refine, device))
    return results


def compute_high_band_mask(clips: Clips, estimate: MaskEstimate) -> Tensor:
    """Return (batch, HIGH_BAND_COUNT, frames), which is 0 outside the vocal segments."""
    mask = estimate.high_band_mask
    mask = extrapolate_high_band_mask(clips, estimate.mask) if mask is None else mask
    return mask * estimate.vocal[:, None]


def compute_mean_power(clips: Clips) -> Tensor:
    """Return (batch): the mean square of each clip before normalization."""
    energy = torch.linalg.vector_norm(clips.audio, dim=(1, 2)).square()
    return energy / (clips.lengths * clips.audio.shape[1]) * clips.scale.flatten().square()
