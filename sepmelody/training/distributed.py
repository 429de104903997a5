"""Data-parallel training under ``torchrun``: each process samples its own mixtures."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed, nn

_TIMEOUT = timedelta(hours=6)  # the other ranks wait while rank 0 preprocesses the recordings


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and the number of processes. Only rank 0 writes files."""

    rank: int = 0
    world_size: int = 1

    def broadcast_scalar(self, value: float) -> float:
        """Broadcast ``value`` from rank 0, and return it on every rank."""
        if self.world_size == 1:
            return value
        distributed.broadcast(tensor := torch.tensor(value, dtype=torch.float64), 0)
        return float(tensor)

    def average_gradients(self, network: nn.Module) -> None:
        """All-reduce the gradients. DDP's hooks would run inside the captured CUDA graph."""
        if self.world_size > 1:
            gradients = [p.grad for p in network.parameters() if p.grad is not None]
            flat = torch.cat([gradient.flatten() for gradient in gradients]) / self.world_size
            distributed.all_reduce(flat)
            means = flat.split([gradient.numel() for gradient in gradients])
            for gradient, mean in zip(gradients, means, strict=True):
                gradient.copy_(mean.view(gradient.shape))

    @contextmanager
    def run_main_process_first(self) -> Iterator[None]:
        """Run the block on rank 0 before any other rank enters it."""
        if self.rank != 0:
            self.broadcast_scalar(0)
        yield
        if self.rank == 0:
            self.broadcast_scalar(0)


@contextmanager
def join_process_group(device: torch.device) -> Iterator[tuple[DistributedContext, torch.device]]:
    """Yield this process's context, and its own device of the type of ``device``."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(), device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=_TIMEOUT)
    try:
        yield DistributedContext(distributed.get_rank(), distributed.get_world_size()), device
    finally:
        distributed.destroy_process_group()
