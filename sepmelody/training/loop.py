"""The training loop and its checkpoints. A resumed run equals an uninterrupted one."""

import csv
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
lazy from torch.utils.tensorboard import SummaryWriter

from sepmelody.errors import SettingsError
from sepmelody.io.files import load_tensors, save_tensors
from sepmelody.migrations.checkpoint import convert_checkpoint
from sepmelody.settings import TrainSettings
from sepmelody.training.distributed import DistributedContext
from sepmelody.training.optimizer import Optimizer

type Metrics = Mapping[str, float]
type BatchLoss = Callable[[Any], Tensor]

log = logging.getLogger(__name__)
CHECKPOINT_VERSION = 3
_KEY_PREFIXES = {"network": "network/", "optimizer": "optimiser/"}
_WARMUP_STEPS, _DECAY_FRACTION = 60, 0.6
# With fewer frames per batch, the batch statistics are noisy, so the end of a run freezes them.
_MIN_BATCH_NORM_FRAMES, _FROZEN_NORM_FRACTION, _MIN_FROZEN_NORM_STEP = 4_000, 0.2, 200
_GRAPH_WARMUP_PASSES = 2  # compile kernels and build FFT plans, which a capture cannot do


@dataclass(frozen=True)
class Checkpoint:
    """The state of a stage after ``step`` updates."""

    path: Path
    identity: Mapping[str, Any]  # the values that must be unchanged to resume
    record: Mapping[str, Any] = field(default_factory=dict)  # the names of the training inputs
    step: int = 0
    scores: Metrics = field(default_factory=dict)
    network: Mapping[str, Tensor] = field(default_factory=dict)
    optimizer: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        tensors, fields = convert_checkpoint(*load_tensors(path, "checkpoint", CHECKPOINT_VERSION))
        for name, prefix in _KEY_PREFIXES.items():
            keys = [key for key in tensors if key.startswith(prefix)]
            fields[name] = {key.removeprefix(prefix): tensors[key] for key in keys}
        return cls(path, **fields)

    def write_file(self) -> None:
        tensors: dict[str, Tensor] = {}
        for name, prefix in _KEY_PREFIXES.items():
            tensors |= {prefix + key: tensor for key, tensor in getattr(self, name).items()}
        metadata = {name: getattr(self, name) for name in ("identity", "record", "step", "scores")}
        save_tensors(self.path, "checkpoint", CHECKPOINT_VERSION, tensors, metadata)


@dataclass(frozen=True)
class Stage:
    """A network with its data, its loss and its validation."""

    name: str
    network: nn.Module
    step_count: int
    iter_batches: Callable[[range], Iterator[Any]]  # one batch for each step of the range
    compute_loss: BatchLoss
    compute_metrics: Callable[[], Metrics]  # on the validation set
    use_cuda_graph: bool = False


def compute_learning_rate(step: int, remaining_fraction: float, peak: float) -> float:
    """Return a trapezoidal schedule: linear warmup, constant at ``peak``, linear decay to 0."""
    return peak * min((step + 1) / _WARMUP_STEPS, 1, remaining_fraction / _DECAY_FRACTION)


def run_stage(
    stage: Stage,
    settings: TrainSettings,
    checkpoint: Checkpoint,
    context: DistributedContext,
    deadline: float,
) -> Checkpoint:
    """Train from ``checkpoint``, and return the final checkpoint.

    Training ends at ``stage.step_count`` or at ``deadline`` (by ``time.monotonic``), whichever is
    first, and the learning rate decays to 0 by then.
    """
    network, optimizer, losses = stage.network, Optimizer(stage.network), []
    optimizer.load_state_dict(checkpoint.optimizer)
    graphs: dict[tuple[torch.Size, bool], _CapturedBackward] = {}
    is_small_batch = settings.batch * settings.frames < _MIN_BATCH_NORM_FRAMES
    start_time, steps = time.monotonic(), range(checkpoint.step, stage.step_count)
    for step, batch in enumerate(stage.iter_batches(steps), steps.start):
        elapsed_fraction = (time.monotonic() - start_time) / max(deadline - start_time, 1e-9)
        remaining_time = context.broadcast_scalar(max(1 - elapsed_fraction, 0))
        remaining = min(1 - step / stage.step_count, remaining_time)
        is_late = remaining < _FROZEN_NORM_FRACTION and step >= _MIN_FROZEN_NORM_STEP
        freeze_norms = is_small_batch and is_late
        for layer in network.train().modules():
            if freeze_norms and isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        if stage.use_cuda_graph:
            if (key := (batch[0].shape, freeze_norms)) not in graphs:
                graphs[key] = _CapturedBackward(network, stage.compute_loss, batch)
            loss = graphs[key](batch)
        else:
            loss = stage.compute_loss(batch)
            loss.backward()
        context.average_gradients(network)
        learning_rate = compute_learning_rate(step, remaining, settings.get_learning_rate())
        optimizer.step(learning_rate)
        losses.append(loss.detach())
        is_last = step + 1 == stage.step_count or remaining_time == 0
        if is_last or (step + 1) % settings.checkpoint_every == 0:
            network.eval()
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                metrics = {"loss": float(torch.stack(losses).mean()), **stage.compute_metrics()}
            if not math.isfinite(metrics["loss"] + metrics["validation_loss"]):
                raise SettingsError(f"The loss diverged by step {step}. Decrease learning_rate.")
            losses.clear()
            checkpoint = replace(checkpoint, step=step + 1, network=network.state_dict())
            checkpoint = replace(checkpoint, scores=metrics, optimizer=optimizer.state_dict())
            if context.rank == 0:
                checkpoint.write_file()
                _log_metrics(stage, checkpoint, learning_rate)
        if is_last:
            break
    network.eval()
    return checkpoint


def _log_metrics(stage: Stage, checkpoint: Checkpoint, learning_rate: float) -> None:
    step, values = checkpoint.step, {"learning_rate": learning_rate, **checkpoint.scores}
    write_curves(checkpoint.path.parent, stage.name, step, values)
    summary = ", ".join(f"{name} {value:.3f}" for name, value in checkpoint.scores.items())
    log.info("%s, step %d of %d: %s", stage.name, step, stage.step_count, summary)


def write_curves(directory: Path, stage_name: str, step: int, values: Metrics) -> None:
    """Append ``values`` to ``curves.csv`` and, if it is installed, to TensorBoard's events."""
    with (directory / "curves.csv").open("a", newline="", encoding="utf-8") as file:
        header = [] if file.tell() else [("stage", "step", "measure", "value")]
        csv.writer(file).writerows([*header, *((stage_name, step, *row) for row in values.items())])
    if find_spec("tensorboard"):
        with SummaryWriter(directory / "tensorboard") as writer:
            for name, value in values.items():
                writer.add_scalar(f"{stage_name}/{name}", value, step)


class _CapturedBackward:
    """Replays ``compute_loss(batch).backward()`` from a CUDA graph, since it is launch-bound.

    Batches are named tuples of one shape. ``compute_loss`` must not synchronize with the host, or
    copy from it.
    """

    def __init__(self, network: nn.Module, compute_loss: BatchLoss, batch: Any) -> None:
        self.parameters = list(network.parameters())
        self.batch = batch._make(tensor.clone() for tensor in batch)
        self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        buffers = [buffer.clone() for buffer in network.buffers()]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_GRAPH_WARMUP_PASSES):
                compute_loss(self.batch).backward()
                network.zero_grad()
        # thread_local lets other threads use CUDA during the capture.
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            loss = compute_loss(self.batch)
            loss.backward()
        self.loss = loss.detach()
        self.gradients = [parameter.grad for parameter in self.parameters]
        for buffer, value in zip(network.buffers(), buffers, strict=True):
            buffer.copy_(value)  # the warmup changed the running statistics of the batch norms

    def __call__(self, batch: Any) -> Tensor:
        """Set the parameters' gradients for ``batch``, and return its loss."""
        for target, value in zip(self.batch, batch, strict=True):
            target.copy_(value)
        self.graph.replay()
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
        return self.loss.clone()
