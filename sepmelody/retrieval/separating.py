"""The separator and weights settings that the built-in matchers share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sepmelody.pipeline import Pipeline
from sepmelody.runtime.hashing import hash_file
from sepmelody.separation.interface import ReadsStemFiles
from sepmelody.separation.registry import DEFAULT_SEPARATOR, SeparatorSpec, create_separator
from sepmelody.types import Device


@dataclass(frozen=True, kw_only=True)
class SeparatingMatcher:
    """Base class of matchers that get a recording's vocals or melody from the pipeline."""

    separator: SeparatorSpec | None = None  # for indexed songs; accepts what `--separator` does
    weights: str | None = None  # a file from `sepmelody train`; None selects the shipped weights

    @property
    def has_default_separator(self) -> bool:
        return self.separator in (None, DEFAULT_SEPARATOR)

    @property
    def stems_path(self) -> Path | None:
        """The location of the precomputed stems, if ``separator`` reads any."""
        separator = self._song_separator
        return separator.stems_path if isinstance(separator, ReadsStemFiles) else None

    def build_song_pipeline(self, device: Device) -> Pipeline:
        return Pipeline.of(self._song_separator, device, weights=self.weights)

    def compute_model_id(self) -> str:
        """Return the hash of the weights, followed by the name of a non-default separator."""
        extractor = self.build_song_pipeline("cpu").melody_extractor
        weights_hash = "".join(map(hash_file, extractor.weights_paths))
        if self.has_default_separator:
            return weights_hash
        separator = self._song_separator
        name = getattr(separator, "__qualname__", type(separator).__qualname__)
        return f"{weights_hash} {self.separator if isinstance(self.separator, str) else name}"

    @cached_property
    def _song_separator(self) -> SeparatorSpec:
        return create_separator(DEFAULT_SEPARATOR if self.separator is None else self.separator)
