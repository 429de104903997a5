"""Splitting a vocal stem into voices: a lead and backing vocals, or one voice per supplied part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from scipy.fft import next_fast_len

from sepmelody.dsp.pitch import hz_to_midi, midi_to_hz
from sepmelody.dsp.stft import compute_power, istft, stft
from sepmelody.models import multichannel_wiener
from sepmelody.models.polyphony import (
    FRAME_RATE,
    VoiceSettings,
    compute_voice_masks,
    fit_lead_and_backing,
    fit_voices,
)
from sepmelody.runtime.batch_executor import run_on_device
from sepmelody.separation.batching import ClipResult, PreparedClip
from sepmelody.separation.interface import Estimate
from sepmelody.separation.source_filter import SourceFilter
from sepmelody.types import Audio, Melody

_MIN_VOICED_FRACTION = 0.02  # of a frame's magnitude; a quieter voice is reported as unvoiced
_NOISE_RADIUS_FRAMES = 10


class Voice(NamedTuple):
    """The stem and the pitch track of one voice."""

    audio: Audio
    melody: Melody


def split_voices(
    vocals: Audio,
    parts: Sequence[Melody],
    settings: VoiceSettings = VoiceSettings(),
    *,
    device: torch.device | None = None,
) -> list[Voice]:
    """Split ``vocals`` into stems on the CPU that sum to it. EM runs on ``device``.

    Several ``parts`` give one voice each. A single part is the lead, and the second voice is then
    the backing vocals. The pitches of ``parts`` may be approximate in tuning and timing.
    """
    samples, sample_rate = vocals.samples.to(device, torch.float32), vocals.sample_rate
    hop_length = round(sample_rate / FRAME_RATE)
    window_length = 2 * next_fast_len(round(sample_rate * settings.window_s / 2), real=True)
    spectra = stft(samples, window_length, hop_length)
    hz = torch.fft.rfftfreq(window_length, 1 / sample_rate, device=samples.device)
    hz = hz[hz < settings.max_hz]
    magnitudes = compute_power(spectra[:, : len(hz)].mT).sum(0).sqrt()
    magnitudes = magnitudes / (magnitudes.mean() + 1e-20) + 1e-6
    times = np.arange(len(magnitudes)) * hop_length / sample_rate
    f0_hz = torch.tensor(np.stack([part.at(times) for part in parts])).to(magnitudes)
    midi = hz_to_midi(torch.where(f0_hz > 0, f0_hz, torch.nan))
    if len(parts) == 1:
        fit = fit_lead_and_backing(magnitudes, hz, midi[0], settings)
        noise_weights = magnitudes.new_tensor([[1.0], [0.0]])
    else:
        fit = fit_voices(magnitudes, hz, midi, settings)
        noise_weights = _weight_by_proximity(fit.voiced)
    masks = compute_voice_masks(fit, noise_weights, settings.wiener_exponent)
    stems = [samples]
    for mask in _extend_masks(masks[1:], magnitudes, spectra.shape[1]):
        filtered = multichannel_wiener(spectra, mask) if len(samples) > 1 else spectra * mask
        stems.append(istft(filtered, hop_length, samples.shape[-1]))
        stems[0] = stems[0] - stems[-1]
    fractions = fit.harmonics.sum(-1) / magnitudes.sum(-1)
    voiced = (fit.voiced & (fractions > _MIN_VOICED_FRACTION)).cpu().numpy()
    melodies = (Melody.from_f0(times, f0) for f0 in midi_to_hz(fit.midi).cpu().numpy() * voiced)
    pairs = zip(stems, melodies, strict=True)
    return [Voice(Audio(stem.cpu(), sample_rate), melody) for stem, melody in pairs]


def split_batch(
    jobs: Sequence[tuple[Audio, Sequence[Melody], VoiceSettings]], device: torch.device
) -> list[list[Voice]]:
    """Apply :func:`split_voices` to each job, as a batch function of ``run_on_device``."""
    return [split_voices(*job, device=device) for job in jobs]


@dataclass(frozen=True, kw_only=True)
class LeadSeparator(SourceFilter):
    """Extracts only the lead, so the accompaniment keeps the backing vocals, as in karaoke.

    The split follows the source-filter model, whose masks and ``to_module`` cover all voices.
    """

    piece_s: float = 30.0  # shorter than the default, because a chunk is split as one block
    splitting: VoiceSettings = VoiceSettings()

    def finish(self, prepared: PreparedClip, result: ClipResult) -> Estimate:
        estimate = super().finish(prepared, result)
        if estimate.vocals is None or estimate.melody is None:
            return estimate
        job = estimate.vocals, [estimate.melody], self.splitting
        return replace(estimate, vocals=run_on_device(result.device, split_batch, job)[0].audio)


def _weight_by_proximity(voiced: Tensor) -> Tensor:
    """Return (voices, frames) weights that assign a consonant to the voices active near it."""
    padded = torch.nn.functional.pad(voiced.float(), (_NOISE_RADIUS_FRAMES,) * 2)
    return padded.unfold(-1, 2 * _NOISE_RADIUS_FRAMES + 1, 1).mean(-1) + 1e-3


def _extend_masks(masks: Tensor, magnitudes: Tensor, bin_count: int) -> Tensor:
    """Extend (voices, frames, bins) to (voices, bin_count, frames) with its top third's mean."""
    top = slice(masks.shape[-1] * 2 // 3, None)
    mean = (masks[..., top] * magnitudes[:, top]).sum(-1) / magnitudes[:, top].sum(-1)
    extension = mean[..., None].expand(-1, -1, bin_count - masks.shape[-1])
    return torch.cat([masks, extension], -1).mT
