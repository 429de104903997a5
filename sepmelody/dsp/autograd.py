"""Operations that keep gradients valid, and add no cost when no gradient is required."""

import torch
from torch import Tensor


def clone_if_tracked(values: Tensor) -> Tensor:
    """Return ``values`` for an in-place operation, or a copy if autograd may have saved it."""
    return values.clone() if values.requires_grad else values


def safe_power(values: Tensor, exponent: float) -> Tensor:
    """Return non-negative ``values ** exponent``, with a gradient of 0 instead of infinity at 0."""
    if not values.requires_grad:
        return values**exponent
    is_positive = values > 0
    return torch.where(is_positive, values, 1) ** exponent * is_positive


def promote_precision(values: Tensor) -> Tensor:
    """Convert ``values`` to float32, unless they are float64."""
    return values if values.dtype == torch.float64 else values.float()
