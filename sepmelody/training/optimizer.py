"""The optimizer: orthogonalized momentum (Muon) for the hidden matrices, Adam for the rest."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_MOMENTUM, _WEIGHT_DECAY, _MAX_GRADIENT_NORM = 0.95, 0.05, 2.0
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Jordan et al. (2024)


class Optimizer:
    """Equals ``torch.optim.Muon`` on flattened weights, but batches the weights of each shape."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.matrices = [
            weight
            for layer in network.modules()
            if isinstance(layer, nn.Conv2d | nn.Linear | nn.LSTM)
            for weight in layer.parameters()
            if weight.ndim > 1 and min(weight.shape[:2]) >= 16
        ]
        self.indices_by_shape: dict[torch.Size, list[int]] = {}
        for index, weight in enumerate(self.matrices):
            self.indices_by_shape.setdefault(weight.flatten(1).shape, []).append(index)
        self.momenta = {
            shape: self.matrices[indices[0]].new_zeros(len(indices), *shape)
            for shape, indices in self.indices_by_shape.items()
        }
        matrix_ids = {id(weight) for weight in self.matrices}
        others = [weight for weight in network.parameters() if id(weight) not in matrix_ids]
        self.adam = torch.optim.Adam(others, betas=(0.9, 0.98))

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update the parameters that have gradients, and clear the gradients."""
        nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        self.adam.param_groups[0]["lr"] = learning_rate
        decay = 1 - learning_rate * _WEIGHT_DECAY
        self.adam.step()
        for shape, indices in self.indices_by_shape.items():
            weights = [self.matrices[index] for index in indices]
            unflattened = (0 * weight if weight.grad is None else weight.grad for weight in weights)
            gradients = torch.stack([gradient.flatten(1) for gradient in unflattened])
            momentum = self.momenta[shape].lerp_(gradients, 1 - _MOMENTUM)
            updates = _orthogonalize_matrices(gradients.lerp_(momentum, _MOMENTUM))
            updates *= 0.2 * max(shape) ** 0.5 * learning_rate  # the RMS of an Adam update
            for weight, update in zip(weights, updates, strict=True):
                if weight.grad is not None:
                    torch.add(update.view(weight.shape).neg(), weight, alpha=decay, out=weight)
        self.network.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        state = {name: momentum.clone() for name, momentum in self._get_momenta().items()}
        for index, moments in self.adam.state_dict()["state"].items():
            state |= {f"adam.{index}.{key}": value for key, value in moments.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        adam, momenta = self.adam.state_dict(), self._get_momenta()
        for name, value in state.items():
            if name in momenta:
                momenta[name].copy_(value)
            else:
                _, index, key = name.split(".")
                adam["state"].setdefault(int(index), {})[key] = value
        self.adam.load_state_dict(adam)

    def _get_momenta(self) -> dict[str, Tensor]:
        return {
            f"muon.{index}.momentum_buffer": momentum
            for shape, indices in self.indices_by_shape.items()
            for index, momentum in zip(indices, self.momenta[shape], strict=True)
        }


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of (batch, rows, columns) near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT.contiguous()
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    result = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    result = result.bfloat16() if result.is_cuda else result
    for _ in range(5):
        gram = result @ result.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        result = torch.baddbmm(result, polynomial, result, beta=linear)
    return result.float()
