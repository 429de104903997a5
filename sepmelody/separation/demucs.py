"""Hybrid Transformer Demucs (Rouard, Massa and Défossez, 2023), through the demucs package."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
lazy from demucs.apply import apply_model
lazy from demucs.htdemucs import HTDemucs as Network
lazy from demucs.pretrained import SOURCES, get_model

from sepmelody.errors import AudioError, SettingsError
from sepmelody.separation.interface import Estimate, Needs
from sepmelody.settings import check_ranges
from sepmelody.types import Audio

# demucs declares sphn, which has no Python 3.15 wheel and is used only for its own file I/O.
INSTALL_COMMAND = "pip install --no-deps demucs einops julius"


@dataclass(frozen=True)
class HTDemucs:
    """Requires ``demucs``. The weights are downloaded from the Hugging Face hub on first use."""

    model: str | None = "htdemucs"  # or htdemucs_ft, etc.; None uses random weights, for timing
    overlap: float = 0.25  # between the segments of `demucs.apply`

    needs = Needs(sample_rate=44_100, channels=2, piece_s=100, context_s=4)

    def __post_init__(self) -> None:
        check_ranges(self, overlap=(0, 0.9))

    @cached_property
    def network(self) -> Any:
        try:
            network_class, load_pretrained = Network, get_model  # resolves the lazy imports
        except ImportError as error:
            message = f"htdemucs cannot import {error.name}. Install it with: {INSTALL_COMMAND}"
            raise SettingsError(message) from error
        if self.model is None:
            return network_class(SOURCES, segment=7.8, bottom_channels=512).eval()
        try:
            return load_pretrained(f"hf://{self.model}")  # safetensors; the default is pickles
        except Exception as error:  # the hub client also raises its HTTP library's exceptions
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            message = f"Cannot download {self.model} from the Hugging Face hub: {cause}."
            raise SettingsError(message) from error

    def load_weights(self) -> None:
        _ = self.network

    @torch.no_grad()
    def __call__(self, mixture: Audio) -> Estimate:
        samples = mixture.samples
        if (mixture.sample_rate, len(samples)) != (self.needs.sample_rate, self.needs.channels):
            raise AudioError(
                f"htdemucs requires stereo at 44100 Hz, got {mixture}. "
                "Use sepmelody.separate(mixture, model=...), which converts it."
            )
        network = self.network
        # demucs normalizes by the mono downmix, which is zero for channels in antiphase.
        scale = samples.mean(0).std(correction=0).clamp_min(0.1 * samples.std(correction=0))
        normalized = (samples - samples.mean()) / (scale + 1e-8)
        # Shifts are drawn from Python's global generator, which would make runs nondeterministic.
        sources = apply_model(network, normalized[None], shifts=0, overlap=self.overlap)[0]
        stems = {
            name: Audio(source * scale, mixture.sample_rate)
            for name, source in zip(network.sources, sources, strict=True)
        }
        return Estimate(stems.pop("vocals"), stems=stems)
