"""A per-track cache of the learned prior's outputs, shared by the settings of a sweep."""

import hashlib
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

from sepmelody.dsp.clips import Clips
from sepmelody.prior.interface import Guess
from sepmelody.prior.learned import LearnedPrior
from sepmelody.separation.interface import SupportsPitchPrior
from sepmelody.settings import GridSettings


@dataclass
class PriorCache:
    """Outputs with their wall and CPU times, so that a cache hit still counts toward a cost."""

    cpu_clock: Callable[[], float]
    entries: dict[Any, tuple[Guess, float, float]] = field(default_factory=dict)
    saved_wall_s: float = 0.0
    saved_cpu_s: float = 0.0


# Unset in a GPU's executor thread, whose batches mix tracks.
active_cache: ContextVar[PriorCache | None] = ContextVar("active_cache", default=None)


def enable_prior_cache(separator: Any) -> Any:
    """Return an equivalent separator whose learned prior uses ``active_cache``."""
    if isinstance(separator, SupportsPitchPrior) and type(separator.pitch_prior) is LearnedPrior:
        settings = _get_fields(separator.pitch_prior, LearnedPrior)
        return separator.with_pitch_prior(_CachedPrior(**settings))
    return separator


@dataclass(frozen=True)
class _CachedPrior(LearnedPrior):
    def __call__(self, clips: Clips) -> Guess:
        if (cache := active_cache.get()) is None:
            return super().__call__(clips)
        key = (self, *map(_to_cache_key, _get_fields(clips, Clips).values()))
        if key in cache.entries:
            cache.saved_wall_s += cache.entries[key][1]
            cache.saved_cpu_s += cache.entries[key][2]
        else:
            wall_s, cpu_s = time.perf_counter(), cache.cpu_clock()
            output = super().__call__(clips)
            cache.entries[key] = output, time.perf_counter() - wall_s, cache.cpu_clock() - cpu_s
        return cache.entries[key][0]


def _to_cache_key(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, hashlib.sha256(value.cpu().numpy().tobytes()).digest()
    if isinstance(value, GridSettings):  # may be a whole model, whose other settings are irrelevant
        return GridSettings(**_get_fields(value, GridSettings))
    return value


def _get_fields(instance: object, dataclass_type: type[Any]) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(dataclass_type)}
