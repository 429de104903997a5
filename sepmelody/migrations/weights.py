"""Conversion of version 1 weights files. Versions 2 and 3 differ only by optional tensors."""

from collections.abc import Mapping
from typing import Any

# These layers have zero-initialized outputs, so adding them does not change the predictions.
_LAYERS_SINCE_V2 = tuple(
    f"prior.{name}" for name in ("rough_stereo", "others_out", "mask_extra", "treble", "refiner")
)


def read_architecture(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the architecture's name and sizes. Version 1 stores only the width."""
    if "architecture" in metadata:
        return dict(metadata["architecture"])
    return {"name": "four_unets", "width": metadata["width"], "depth": 0, "pitches": 160}


def select_missing_tensors[T](
    metadata: Mapping[str, Any], initial: Mapping[str, T]
) -> dict[str, T]:
    """Return the entries of the state dict ``initial`` that the file's version does not have."""
    prefixes = () if "architecture" in metadata else _LAYERS_SINCE_V2
    return {name: tensor for name, tensor in initial.items() if name.startswith(prefixes)}
