"""Batched rendering of mixture specs on the training device, and the dataset built on it."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from joblib.externals.loky import ProcessPoolExecutor
from torch import Tensor

from sepmelody.dsp.blocks import split_frames
from sepmelody.dsp.stft import compute_power
from sepmelody.prior.features import HOP as PRIOR_HOP
from sepmelody.synth.oscillator import CONTROL_HOP
from sepmelody.training.augmentation.mixture_spec import (
    DELAY_COUNT,
    REVERB_COUNT,
    MixtureSpec,
    MixtureSpecSampler,
)
from sepmelody.training.augmentation.transforms import AugmentedSource
from sepmelody.training.recordings import EQ_FREQUENCIES_HZ, HOP_LENGTH, SAMPLE_RATE, SourceSampler
from sepmelody.types import Array

_BUS_COUNT, _NOISE_COUNT = 3, 8
_FRAMES_PER_PRIOR_FRAME = PRIOR_HOP // CONTROL_HOP
_LONG_BATCH_PERIOD, _LONG_BATCH_FACTOR = 4, 3
_worker_dataset: DynamicMixingDataset  # assigned only in worker processes


class MixtureSpecBatch(NamedTuple):
    """Mixture specs as tensors. A row is one channel of one source."""

    starts: Tensor  # (rows, frames): the index in the sample buffer at which each frame starts
    offsets: Tensor  # (rows, frames): the fractional part of that index
    speeds: Tensor  # (rows, frames)
    gains: Tensor  # (rows, frames + 1)
    drives: Tensor  # (rows,)
    modulations: Tensor  # (rows, frames, 3): the depth, the phase and its increment per sample
    eq_gains: Tensor  # (rows, EQ_FREQUENCIES_HZ)
    pan_gains: Tensor  # (rows, 2)
    bus_indices: Tensor  # (rows,)
    bus_parameters: Tensor  # (batch, buses, 4): the scalar fields of Bus
    master_parameters: Tensor  # (batch, 4): the scalar fields of MixtureSpec
    f0_hz: Tensor  # (batch, the prior's frames)

    @classmethod
    def from_specs(cls, specs: Sequence[MixtureSpec]) -> Self:
        """Collate ``specs``, which must have equal lengths."""
        buses, rows = [bus for spec in specs for bus in spec[:3]], []
        for bus_index, bus in enumerate(buses):
            for source in bus.sources:
                length = len(source.entry.recording.power) * HOP_LENGTH
                starts, offsets = np.divmod((source.positions[:-1] * HOP_LENGTH - 1) % length, 1)
                shared = offsets, source.speed[:-1], source.gain, source.drive
                effects = _compute_modulation(source), source.eq_gains
                for base, pan in zip(source.entry.channel_offsets, source.pan_matrix, strict=True):
                    rows.append((base + starts.astype(np.int64), *shared, *effects, pan, bus_index))
        columns = [
            *zip(*rows, strict=True),
            np.reshape([bus[1:] for bus in buses], (len(specs), _BUS_COUNT, -1)),
            [spec[4:] for spec in specs],
            [spec.f0_hz[::_FRAMES_PER_PRIOR_FRAME] for spec in specs],
        ]
        tensors = (torch.from_numpy(np.array(column)) for column in columns)
        return cls(*(x.float() if x.is_floating_point() else x for x in tensors))


def _compute_modulation(source: AugmentedSource) -> Array:
    f0_hz = np.nan_to_num(source.f0_hz) if np.any(source.am_depth) else np.zeros(len(source.speed))
    increment = 2 * np.pi * source.am_ratio * f0_hz / SAMPLE_RATE
    phase = HOP_LENGTH * (np.cumsum(increment) - increment) % (2 * np.pi)
    return np.stack([source.am_depth * (f0_hz > 0), phase, increment], -1)[:-1]


class MixtureBatch(NamedTuple):
    """Stereo mixtures and their vocals, each one sample short of a whole number of frames."""

    mixture: Tensor  # (batch, 2, samples), at the prior's sample rate
    vocals: Tensor
    wideband_mixture: Tensor  # the same at SAMPLE_RATE, with the high band
    wideband_vocals: Tensor
    f0_hz: Tensor  # (batch, the prior's frames) of the lead: 0 if unvoiced, NaN if unknown


@dataclass(frozen=True, eq=False)
class DynamicMixingDataset:
    """New mixtures at each step. A batch is a function of ``seed`` and the step alone."""

    sources: SourceSampler
    sample_buffer: Tensor
    seed: Sequence[int]
    batch_size: int
    frame_count: int  # in the prior's frames
    has_long_batches: bool = False  # some steps have fewer, longer mixtures, for the LSTMs

    def sample_specs(self, step: int) -> MixtureSpecBatch:
        is_long = self.has_long_batches and (step + 1) % _LONG_BATCH_PERIOD == 0
        factor = _LONG_BATCH_FACTOR if is_long else 1
        rng = np.random.default_rng([*self.seed, step])
        frame_count = factor * self.frame_count * _FRAMES_PER_PRIOR_FRAME
        sampler = MixtureSpecSampler(self.sources, frame_count, rng)
        specs = [sampler.sample_spec() for _ in range(max(self.batch_size // factor, 1))]
        return MixtureSpecBatch.from_specs(specs)

    def iter_batches(self, steps: Iterable[int], worker_count: int = 0) -> Iterator[MixtureBatch]:
        """Yield the batch of each of ``steps``, while ``worker_count`` processes prefetch specs."""
        if not worker_count:
            yield from (render_batch(self.sample_specs(step), self.sample_buffer) for step in steps)
            return
        # Unlike multiprocessing, loky does not import __main__, so a script needs no main guard.
        with ProcessPoolExecutor(
            worker_count,
            initializer=_initialize_worker,
            initargs=[replace(self, sample_buffer=torch.empty(0))],
            env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        ) as executor:
            # loky's override of map() lacks `buffersize`, and would submit all steps at once.
            batches = Executor.map(executor, _sample_in_worker, steps, buffersize=2 * worker_count)
            yield from (render_batch(specs, self.sample_buffer) for specs in batches)


def _initialize_worker(dataset: DynamicMixingDataset) -> None:
    global _worker_dataset
    _worker_dataset = dataset


def _sample_in_worker(step: int) -> MixtureSpecBatch:
    return _worker_dataset.sample_specs(step)


@torch.no_grad()
def render_batch(specs: MixtureSpecBatch, sample_buffer: Tensor) -> MixtureBatch:
    """Render ``specs`` on the buffer's device. Reverb and delay are circular convolutions."""
    device, (row_count, frame_count) = sample_buffer.device, specs.starts.shape
    windows = sample_buffer.unfold(0, int(specs.speeds.max() * HOP_LENGTH) + 5, 1)
    specs = MixtureSpecBatch(*(tensor.to(device, non_blocking=True) for tensor in specs))
    batch_size, sample_count = len(specs.f0_hz), frame_count * HOP_LENGTH
    tables = _build_tables(sample_count, device)
    buses = torch.zeros(batch_size * _BUS_COUNT, 2, 2 * len(tables.frequencies_hz), device=device)
    for rows in split_frames(row_count, sample_count, device):
        spectra = torch.fft.rfft(_read_rows(windows, specs, rows))
        spectra = torch.view_as_real(_apply_eq(spectra, specs.eq_gains[rows], tables)).flatten(1)
        panned = spectra[:, None] * specs.pan_gains[rows, :, None]
        buses.index_add_(0, specs.bus_indices[rows], panned)
    dry = torch.view_as_complex(buses.view(batch_size, _BUS_COUNT, 2, -1, 2))
    blocks = [
        _mix_buses(dry[block], specs.bus_parameters[block], specs.master_parameters[block], tables)
        for block in split_frames(batch_size, _BUS_COUNT * 2 * sample_count, device)
    ]
    signals = [torch.cat(parts)[..., :-1] for parts in zip(*blocks, strict=True)]
    return MixtureBatch._make([*signals, specs.f0_hz])


def compute_resampler_response(frequencies_hz: Tensor) -> Tensor:
    """Return the approximate anti-aliasing gain of resampling to 16 kHz."""
    return ((1 - frequencies_hz / 7900) / 0.07).clamp(0, 1)


class _Tables(NamedTuple):
    frequencies_hz: Tensor  # (bins,)
    eq_indices: Tensor  # (bins,): the knot of EQ_FREQUENCIES_HZ below each bin
    eq_fractions: Tensor  # (bins,): the bin's position between that knot and the next
    reverbs: Tensor  # complex (REVERB_COUNT, 2, bins), at unit power
    delays: Tensor  # complex (DELAY_COUNT, 2, bins)
    noises: Tensor  # complex (_NOISE_COUNT, 2, bins)


def _read_rows(windows: Tensor, specs: MixtureSpecBatch, rows: slice) -> Tensor:
    """Return (rows, samples) by Catmull-Rom interpolation, with gain, modulation and saturation."""
    starts, offsets, speeds, gains, drives, modulations = (tensor[rows] for tensor in specs[:6])
    ramp = torch.arange(HOP_LENGTH, device=starts.device, dtype=torch.float32)
    positions = torch.addcmul(offsets[..., None], speeds[..., None], ramp)
    indices, fractions, windows = positions.long(), positions.frac_(), windows[starts].float()
    p0, p1, p2, p3 = (windows[..., shift:].gather(-1, indices) for shift in range(4))
    cubic = (p1 - p2).mul_(3).add_(p3).sub_(p0)
    quadratic = (p0 + p2).sub_(p1, alpha=2).sub_(cubic)
    slope = p2.sub_(p0).addcmul_(fractions, quadratic.addcmul_(fractions, cubic))
    gain = torch.addcmul(gains[:, :-1, None], gains.diff()[..., None], ramp / HOP_LENGTH)
    depth, phase, increment = modulations.split(1, -1)
    scale = (1 + depth**2 / 2).rsqrt()  # preserves the power
    gain *= scale.addcmul(torch.addcmul(phase, increment, ramp).sin_(), depth * scale)
    samples = p1.addcmul_(fractions, slope, value=0.5).mul_(gain).flatten(1)
    drive = drives[:, None] + 1e-3
    return samples.mul_(drive).tanh_().mul_((1 + drive**2).sqrt() / drive)


def _apply_eq(spectra: Tensor, eq_gains: Tensor, tables: _Tables) -> Tensor:
    """Equalize ``spectra`` (rows, bins), preserving the power of each row."""
    left, right = (x.index_select(1, tables.eq_indices) for x in (eq_gains, eq_gains[:, 1:]))
    response, power = left.lerp_(right, tables.eq_fractions), compute_power(spectra)
    power_gain = torch.linalg.vecdot(power, response.square()) / (power.sum(-1) + 1e-12)
    return spectra * response.mul_((power_gain[:, None] + 1e-4).rsqrt())


def _mix_buses(dry: Tensor, effects: Tensor, master: Tensor, tables: _Tables) -> list[Tensor]:
    """Mix the spectra ``dry`` (batch, buses, 2, bins) into the four signals of a MixtureBatch."""
    reverb_index, reverb_gain, delay_index, delay_gain = effects[..., None, None].unbind(2)
    accompaniment_db, noise_db, cutoff_hz, is_mono = master[..., None, None].unbind(1)
    response = _scale_spectra(tables.reverbs[reverb_index[..., 0, 0].long()], reverb_gain / 2)
    response += _scale_spectra(tables.delays[delay_index[..., 0, 0].long()], delay_gain / 2)
    vocals, instruments, stems = response.mul_(dry[:, :, :1] + dry[:, :, 1:]).add_(dry).unbind(1)
    accompaniment, sample_count = instruments + stems, 2 * len(tables.frequencies_hz) - 2
    norm = torch.view_as_real(accompaniment).square().sum((1, 2, 3)).sqrt()[:, None, None]
    gain = 10 ** (accompaniment_db / 20) / (norm / sample_count).clamp_min(0.05)
    noise = tables.noises[(noise_db[:, 0, 0] * 1000).long() % _NOISE_COUNT]
    _scale_spectra(accompaniment, gain).add_(_scale_spectra(noise, 10 ** (noise_db / 20)))
    wideband = torch.stack([accompaniment.add_(vocals), vocals])
    wideband = torch.where(is_mono > 0, (wideband[:, :, :1] + wideband[:, :, 1:]) / 2, wideband)
    wideband = wideband * ((1 - tables.frequencies_hz / cutoff_hz) / 0.04).clamp_(0, 1)
    # A file that was recorded at 16 kHz has not passed through a resampler.
    rolloff = compute_resampler_response(tables.frequencies_hz[: sample_count // 4 + 1])
    low_band = wideband[..., : len(rolloff)] * torch.where(cutoff_hz > 9000, rolloff / 2, 0.5)
    return [*torch.fft.irfft(low_band), *torch.fft.irfft(wideband)]


def _scale_spectra(spectra: Tensor, gain: Tensor) -> Tensor:
    """Multiply in place by a real ``gain``, without promoting it to complex."""
    torch.view_as_real(spectra).flatten(-2).mul_(gain)
    return spectra


@lru_cache(maxsize=4)
def _build_tables(sample_count: int, device: torch.device) -> _Tables:
    generator = torch.Generator().manual_seed(0)

    def sample_uniform(low: float, high: float, count: int) -> Tensor:
        return low + (high - low) * torch.rand(count, 1, 1, generator=generator)

    def sample_noise(count: int) -> Tensor:
        return torch.randn(count, 2, sample_count, generator=generator)

    def sample_reverb_tail(decay: float) -> Tensor:
        envelope = (-decay * times_s / rt60_s).clamp_min(-30).exp()
        return torch.fft.rfft(sample_noise(REVERB_COUNT) * (times_s > predelay_s) * envelope)

    hz = torch.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE)
    times_s = torch.arange(sample_count) / SAMPLE_RATE
    rt60_s = sample_uniform(0.5, 1.75, REVERB_COUNT) ** 2
    predelay_s = sample_uniform(0.003, 0.07, REVERB_COUNT)
    slow, fast = sample_reverb_tail(6.9), sample_reverb_tail(14)  # high frequencies decay faster
    low_pass = (1 + (hz / sample_uniform(1500, 9000, REVERB_COUNT)) ** 2).rsqrt()
    reverbs = (slow * low_pass + 0.4 * fast) * hz / (hz + sample_uniform(20, 400, REVERB_COUNT))
    reverbs /= compute_power(reverbs[..., : sample_count // 16]).mean((1, 2), keepdim=True).sqrt()

    ratios = torch.tensor([[1, 1], [1, 1], [1, 1.5], [2, 1]]).repeat(DELAY_COUNT // 4, 1)[..., None]
    delay_s = sample_uniform(0.06, 0.45, DELAY_COUNT)
    loop = (-2j * torch.pi * hz.double() * delay_s * ratios).exp().cfloat()
    loop /= 1 + 1j * hz / sample_uniform(1500, 10_000, DELAY_COUNT)
    delays = loop / (1 - sample_uniform(0, 0.55, DELAY_COUNT) * loop)

    noises = torch.fft.rfft(sample_noise(_NOISE_COUNT))
    noises = noises * (1 + hz / 500) ** -sample_uniform(0, 0.7, _NOISE_COUNT)
    knots = np.interp(hz, EQ_FREQUENCIES_HZ, np.arange(len(EQ_FREQUENCIES_HZ)))
    eq_positions = torch.from_numpy(knots).float() * 0.9999
    tables = hz, eq_positions.long(), eq_positions.frac(), reverbs, delays, noises
    return _Tables(*(table.to(device) for table in tables))
