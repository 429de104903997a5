"""The named sources of a reference and of an estimate, and which of them are compared."""

from collections.abc import Mapping
from pathlib import Path

from torch.nn.functional import pad

from sepmelody.datasets.directory import VOCAL_STEMS, VOICE_STEMS
from sepmelody.datasets.track import Song
from sepmelody.metrics.registry import SOURCES
from sepmelody.separation.interface import Estimate
from sepmelody.types import Audio

# Each source is the sum of its stems. Sources overlap: `accompaniment` includes `drums`.
type Sources = dict[str, list[Audio | Path]]


def group_stems(stems: Mapping[str, Audio | Path]) -> Sources:
    """Return the sources of stems that are named as by ``find_stems``."""
    sources: Sources = {name: [stem] for name, stem in stems.items()}
    if "lead" in sources:  # `find_stems` has renamed a vocal lead
        sources["lead_instrument"] = sources.pop("lead")
    if instruments := [stem for name, stem in stems.items() if name not in VOCAL_STEMS]:
        sources.setdefault("accompaniment", instruments)
    if "vocals" in stems and "backing_vocals" in stems:
        sources |= {"lead": sources["vocals"], "vocals": [stems[name] for name in VOCAL_STEMS]}
    return sources


def compute_backing_vocals(song: Song) -> Audio | None:
    if song.vocals is None or song.lead is None:
        return None
    vocals, lead = song.vocals.samples, song.lead.samples
    return Audio(vocals - pad(lead, (0, vocals.shape[-1] - lead.shape[-1])), song.lead.sample_rate)


def get_song_sources(song: Song) -> Sources:
    """Return the reference sources, or none unless the song has vocals and an accompaniment."""
    if song.vocals is None or song.accompaniment is None:
        return {}
    sources = group_stems({**song.backing, **song.instruments})
    sources |= {"vocals": [song.vocals], "accompaniment": [song.accompaniment]}
    if song.lead is not None and (backing_vocals := compute_backing_vocals(song)):
        sources |= {"lead": [song.lead], "backing_vocals": [backing_vocals]}
    return sources


def get_estimate_sources(estimate: Estimate) -> Sources:
    pair = zip(SOURCES, (estimate.vocals, estimate.accompaniment), strict=True)
    return {name: [stem] for name, stem in [*estimate.stems.items(), *pair] if stem is not None}


def match_sources(
    references: Sources, estimates: Sources
) -> tuple[list[tuple[Sources, Sources]], list[str]]:
    """Return the groups of disjoint sources that are scored jointly, and notes on unmatched stems.

    The groups are the vocals and the accompaniment, the vocals and the instruments, and the voices.
    An estimated accompaniment without stems stands for the mixture minus the vocals.
    """
    references = {"lead": references["vocals"]} | references  # one singer, unless it has a lead
    estimates = {"accompaniment": []} | estimates
    expected, actual = _list_instruments(references), _list_instruments(estimates)
    shared = [name for name in expected if name in actual]
    missing = [name for name in expected if name not in actual]
    extra = [name for name in actual if name not in expected]
    is_sum = estimates["accompaniment"] == [stem for name in actual for stem in estimates[name]]
    if is_sum and missing and not extra and "other" not in actual:
        estimates["accompaniment"] = []  # the sum would lack the missing instruments
    notes = []
    if "other" in shared and missing:
        shared.remove("other")
        if shared:
            notes.append(f"other is not scored, because the estimate lacks {', '.join(missing)}.")
    if not set(shared) - {"other"}:  # `other` alone is the accompaniment
        shared = []
    if extra and "other" in shared:
        estimates["other"] = [stem for name in ("other", *extra) for stem in estimates[name]]
        notes.append(f"The reference lacks {', '.join(extra)}, so other includes them.")
    elif unscored := [name for name in extra if name != "other"]:
        notes.append(f"The reference lacks {', '.join(unscored)}, so they have no scores.")
    has_vocals = "vocals" in estimates
    groups = [
        list(SOURCES) * has_vocals,
        ["vocals"] * has_vocals + shared if shared else [],
        [name for name in VOICE_STEMS if name in references and name in estimates],
    ]
    return [
        ({name: references[name] for name in names}, {name: estimates[name] for name in names})
        for names in filter(None, groups)
    ], notes


def _list_instruments(sources: Sources) -> list[str]:
    return [name for name in sources if name not in (*SOURCES, *VOICE_STEMS)]
