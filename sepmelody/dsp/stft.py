"""The short-time Fourier transform. Frame ``t`` is centered on sample ``t * hop_length``.

Both transforms run in cache-sized blocks, which is several times faster on a CPU than torch's.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sepmelody.dsp.blocks import allocate_tensor, split_frames


def stft(signal: Tensor, window_length: int, hop_length: int) -> Tensor:
    """Return the Hann-window STFT (..., bins, samples // hop_length + 1) of (..., samples).

    Padding is zero, so a clip has the same frames alone as in a zero-padded batch.
    """
    window = torch.hann_window(window_length, dtype=signal.dtype, device=signal.device)
    frames = pad(signal, (window_length // 2,) * 2).unfold(-1, window_length, hop_length)
    shape = (*frames.shape[:-1], window_length // 2 + 1)
    spectra = allocate_tensor(shape, signal.dtype.to_complex(), signal.device)
    for block in split_frames(shape[-2], frames[..., :1, :].numel(), signal.device):
        spectra[..., block, :] = torch.fft.rfft(frames[..., block, :] * window)
    return spectra.mT


def istft(
    spectra: Tensor,
    hop_length: int,
    sample_count: int,
    valid: Tensor | None = None,
    *,
    min_window_sum: float = 0.09,
) -> Tensor:
    """Return the least-squares inverse (..., sample_count) of :func:`stft`.

    Frames where ``valid`` (..., frames) is false are ignored. If the hop exceeds 5/16 of the
    window, the sum of squared windows can approach 0 in the last samples. ``min_window_sum`` floors
    this divisor, so a masked signal fades out there instead of ending in a click.
    """
    frame_count, window_length = spectra.shape[-1], 2 * spectra.shape[-2] - 2
    window = torch.hann_window(window_length, dtype=spectra.dtype.to_real(), device=spectra.device)
    valid = torch.ones_like(window[:1]).expand(frame_count) if valid is None else valid
    signal, window_sum = (
        window.new_zeros(*batch_shape, frame_count + window_length // hop_length + 1, hop_length)
        for batch_shape in (spectra.shape[:-2], valid.shape[:-1])
    )
    for block in split_frames(frame_count, 2 * spectra.shape[:-1].numel(), spectra.device):
        windows = window * valid[..., block, None]
        _overlap_add(torch.fft.irfft(spectra[..., block].mT).mul_(windows), signal, block.start)
        _overlap_add(windows.square(), window_sum, block.start)
    signal = signal.div_(window_sum.clamp_min_(min_window_sum)).flatten(-2)
    return signal[..., window_length // 2 :][..., :sample_count]


def _overlap_add(frames: Tensor, signal: Tensor, first_frame: int) -> None:
    """Add ``frames`` (..., frames, window_length) to ``signal`` (..., hops, hop_length)."""
    for row, segment in enumerate(frames.split(signal.shape[-1], dim=-1), first_frame):
        signal[..., row : row + segment.shape[-2], : segment.shape[-1]] += segment


def compute_power(spectra: Tensor) -> Tensor:
    """Return ``|spectra| ** 2``, without the square root that ``abs`` computes."""
    return spectra.real.square().addcmul_(spectra.imag, spectra.imag)


def make_length_mask(lengths: Tensor, max_length: int) -> Tensor:
    """Return a mask (..., max_length) that is true at the indices below ``lengths`` (...)."""
    return torch.arange(max_length, device=lengths.device) < lengths[..., None]
