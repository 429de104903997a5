"""Conversion of training checkpoints from format versions 1 and 2."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def convert_checkpoint[T](
    tensors: dict[str, T], metadata: dict[str, Any]
) -> tuple[dict[str, T], dict[str, Any]]:
    """Return the tensors and metadata in the format of version 3."""
    identity = metadata["identity"]
    if "record" not in metadata:
        # Version 1: its hashes are not reproducible, and its moments are for a smaller network.
        identity = {key: identity[key] for key in identity if key not in ("data", "start_from")}
        tensors = {key: tensors[key] for key in tensors if key.startswith("network/")}
    prefixes = ("optimiser/", "network/prior.", "network/cascade.")
    if "prior" not in identity and not all(key.startswith(prefixes) for key in tensors):
        # A prior's checkpoint before version 3. Only a fusion's identity has the key "prior".
        tensors = {key.replace("network/", "network/prior."): tensors[key] for key in tensors}
        identity = identity | {"cascade": False}
    return tensors, metadata | {"identity": identity}


def read_validation_names(identity: Mapping[str, Any], track_names: Sequence[str]) -> list[str]:
    """Return a run's validation tracks. Earlier runs did not store them, and split by track."""
    if "validation" in identity:
        return identity["validation"]
    track_count = len(track_names)
    held_out_count = min(max(round(identity["held_out"] * track_count), 1), track_count - 1)
    indices = np.random.default_rng(identity["seed"]).permutation(track_count)[:held_out_count]
    return sorted(track_names[index] for index in indices.tolist())
