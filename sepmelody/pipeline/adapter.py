"""Adapts a plain callable to the BatchSeparator protocol, converting its input and output."""

import inspect
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sepmelody.datasets.directory import ACCOMPANIMENT_NAMES, VOICE_STEMS, normalize_stem_name
from sepmelody.dsp.resample import resample
from sepmelody.errors import AudioError, SettingsError
from sepmelody.io.stream import to_audio
from sepmelody.separation.interface import Chunk, Estimate, Separator, get_needs
from sepmelody.types import Audio, Segment

LENGTH_TOLERANCE_S = 0.2  # exceeds the padding of any codec
_GATE_FADE_S = 0.02  # applied outside each user-supplied segment
_SEPARATOR_LOCK = threading.RLock()  # serializes separators that are not thread-safe


def get_optional_parameters(separator: Separator) -> list[str]:
    """Return which of ``piece`` and ``truth`` a separator takes. Raise if it requires others."""
    function = separator.forward if isinstance(separator, torch.nn.Module) else separator
    signature = inspect.signature(function)
    names = [name for name in ("piece", "truth") if name in signature.parameters]
    try:
        signature.bind(None, **dict.fromkeys(names))
    except TypeError as error:
        raise SettingsError(f"The separator cannot be called on a mixture: {error}.") from error
    return names


class _PreparedInputs(NamedTuple):
    chunk: Chunk
    mixtures: list[Audio]  # one, or the channel pairs of a surround mix
    kind: None = None
    device_bytes: float = 1


@dataclass(frozen=True)
class CallableAdapter:
    """A BatchSeparator that calls ``separator`` once per chunk, or per channel pair."""

    separator: Separator

    def prepare(self, chunk: Chunk) -> _PreparedInputs:
        needs = get_needs(self.separator)
        mixture = resample(chunk.mixture, needs.sample_rate or chunk.mixture.sample_rate)
        samples = mixture.samples if mixture.samples.shape[-1] else pad(mixture.samples, (0, 1))
        groups = [samples.mean(0, keepdim=True) if needs.channels == 1 else samples]
        if needs.channels == 2:
            groups = [pair.expand(2, -1) for pair in samples.split(2)]
        return _PreparedInputs(chunk, [Audio(group, mixture.sample_rate) for group in groups])

    def separate_batch(
        self, batch: Sequence[_PreparedInputs], device: torch.device
    ) -> list[list[Estimate]]:
        # Any other device has a single executor thread.
        needs_lock = device.type == "cpu" and not get_needs(self.separator).thread_safe
        with _SEPARATOR_LOCK if needs_lock else nullcontext():
            return [
                [self._call_separator(x, item.chunk, device) for x in item.mixtures]
                for item in batch
            ]

    def _call_separator(self, mixture: Audio, chunk: Chunk, device: torch.device) -> Estimate:
        available = {"piece": chunk, "truth": chunk.truth}
        arguments = {name: available[name] for name in get_optional_parameters(self.separator)}
        # The separator gets a copy, because it may modify its input in place.
        samples = mixture.samples.to(device, copy=True, memory_format=torch.contiguous_format)
        output = self.separator(Audio(samples, mixture.sample_rate), **arguments)
        return _to_estimate(output, mixture.sample_rate)

    def finish(self, prepared: _PreparedInputs, estimates: list[Estimate]) -> Estimate:
        mixture = prepared.chunk.mixture
        rate = mixture.sample_rate
        groups = mixture.samples.split(2) if len(estimates) > 1 else [mixture.samples]

        def merge_channels(name: str) -> Audio:
            pairs = zip(estimates, groups, strict=True)
            stems = [conform_stem(e.stems[name], Audio(group, rate), name) for e, group in pairs]
            return (
                stems[0] if len(stems) == 1 else Audio(torch.cat([s.samples for s in stems]), rate)
            )

        stems = {name: merge_channels(name) for name in estimates[0].stems}
        vocals, accompaniment = stems.pop("vocals", None), stems.pop("accompaniment", None)
        voices = {name: stems[name].samples for name in VOICE_STEMS if name in stems}
        if vocals is None and voices:
            vocals = Audio(torch.stack([*voices.values()]).sum(0), rate)
        if vocals is None and accompaniment is not None:
            vocals = Audio(mixture.samples - accompaniment.samples, rate)
        if vocals is not None and prepared.chunk.segments is not None:
            gate = _build_gate(prepared.chunk.segments, mixture)
            muted = vocals.samples * (1 - gate)
            vocals = Audio(vocals.samples - muted, rate)
            accompaniment = accompaniment and Audio(accompaniment.samples + muted, rate)
            stems |= {name: Audio(samples * gate, rate) for name, samples in voices.items()}
        return replace(estimates[0], vocals=vocals, accompaniment=accompaniment, stems=stems)


def conform_stem(stem: Audio, mixture: Audio, name: str = "vocals") -> Audio:
    """Return ``stem`` on the CPU, with the sample rate, channel count and length of ``mixture``.

    Raise AudioError if its duration or channel count is incompatible, or if it is not finite.
    """
    channel_count, sample_count = mixture.samples.shape
    channels_match = len(stem.samples) in (1, channel_count) or channel_count == 1
    if not channels_match or abs(stem.duration - mixture.duration) > LENGTH_TOLERANCE_S:
        raise AudioError(f"The estimated {name} stem is {stem}, but the mixture is {mixture}.")
    stem = Audio(stem.samples.detach().to("cpu", torch.float32), stem.sample_rate)
    if not stem.samples.sum().isfinite():
        raise AudioError(f"The estimated {name} stem has NaN or infinite samples.")
    samples = resample(stem, mixture.sample_rate).samples[:, :sample_count]
    if len(samples) != channel_count:
        samples = samples.mean(0, keepdim=True).repeat(channel_count, 1)
    padding = sample_count - samples.shape[-1]
    return Audio(pad(samples, (0, padding)) if padding else samples, mixture.sample_rate)


def _to_estimate(output: Any, sample_rate: int) -> Estimate:
    """Convert samples, Audio, a mapping of stems, or any object with a ``vocals`` attribute.

    The result has every stem in ``stems``, on the CPU.
    """
    if isinstance(output, Audio | Tensor | np.ndarray):
        output = {"vocals": output}
    if isinstance(output, Mapping):
        output = Estimate(stems=output)
    if not hasattr(output, "vocals"):
        raise SettingsError(
            f"The separator returned {type(output).__name__}, not Audio, Estimate or a dict."
        )
    named = output.stems if isinstance(getattr(output, "stems", None), Mapping) else {}
    fields = [(name, getattr(output, name, None)) for name in ("vocals", "accompaniment")]
    stems = {}
    for key, stem in [*named.items(), *fields]:
        name = normalize_stem_name(str(key))
        if not re.fullmatch(r"\w+", name):  # it becomes a file name and a column name
            raise SettingsError(f"The stem name {key!r} must consist of letters, digits and _.")
        stem = to_audio(stem, sample_rate) if isinstance(stem, Tensor | np.ndarray) else stem
        if isinstance(stem, Audio):
            name = "accompaniment" if name in ACCOMPANIMENT_NAMES else name
            stems[name] = Audio(stem.samples.detach().cpu(), stem.sample_rate)
        elif stem is not None:
            raise SettingsError(f"The stem {key!r} is {type(stem).__name__}, not Audio or samples.")
    melody, segments, notes = (getattr(output, x, None) for x in ("melody", "segments", "notes"))
    return Estimate(melody=melody, segments=segments, notes=notes, stems=stems)


def _build_gate(segments: Sequence[Segment], mixture: Audio) -> Tensor:
    """Return a gain (samples) that is 1 inside ``segments`` and fades linearly to 0 outside."""
    rate = mixture.sample_rate
    gate = torch.zeros(mixture.samples.shape[-1])
    fade_length = round(_GATE_FADE_S * rate)
    for segment in segments:
        start, end = (round(min(time_s, mixture.duration + 1) * rate) for time_s in segment)
        first, last = max(start - fade_length, 0), min(end + fade_length, len(gate))
        if first < last:
            indices = torch.arange(first, last)
            ramp = torch.minimum(indices - start, end - indices).clamp_max(0) / fade_length + 1
            gate[first:last] = gate[first:last].maximum(ramp)
    return gate
