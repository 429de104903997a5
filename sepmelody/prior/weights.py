"""Reading and writing weights files, with their training metadata."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from sepmelody.errors import FormatError
from sepmelody.io.files import load_tensors, save_tensors
from sepmelody.migrations.weights import read_architecture, select_missing_tensors
from sepmelody.prior.cascade import RefinerCascade
from sepmelody.prior.fusion import LinearFusion, UNetFusionV1
from sepmelody.prior.network import PriorNetwork
from sepmelody.prior.unet import ResidualConvBlock, ResidualLSTM
from sepmelody.runtime.paths import expand_user_path
from sepmelody.types import PathName

WEIGHTS_VERSION = 3
SHIPPED = Path(__file__).with_name("weights.safetensors")
_BUILT_IN_ARCHITECTURE = "four_unets"


def get_architecture(network: nn.Module) -> dict[str, Any]:
    """Return the architecture's name, and for the built-in one its constructor arguments."""
    if type(network) is PriorNetwork:
        sizes = {name: getattr(network, name) for name in ("width", "depth", "pitches")}
        return {"name": _BUILT_IN_ARCHITECTURE, **sizes}
    return {"name": f"{type(network).__module__}.{type(network).__qualname__}"}


def transfer_weights(network: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load the state dict of a network with no more layers or pitches into a new ``network``.

    The additional layers have zero-initialized outputs, so the predictions do not change.
    """
    state = network.state_dict()
    for name, layer in network.named_modules():
        if isinstance(layer, ResidualLSTM) and f"{name}.out.weight" not in tensors:
            nn.init.zeros_(layer.out.weight)
            nn.init.zeros_(layer.out.bias)
    for name, tensor in tensors.items():
        if state[name].shape != tensor.shape:
            state[name].zero_()
        state[name][tuple(map(slice, tensor.shape))] = tensor


@dataclass(frozen=True)
class Weights:
    """The networks of a weights file, and their training metadata."""

    prior: nn.Module
    fusion: LinearFusion | UNetFusionV1
    record: Mapping[str, Any]  # "tracks", "singers", "files", and the settings of each run
    cascade: RefinerCascade | None = None

    @property
    def trained_jointly(self) -> nn.ModuleDict:
        """The prior and the cascade as one module. The fusion is trained after them."""
        optional = {} if self.cascade is None else {"cascade": self.cascade}
        return nn.ModuleDict({"prior": self.prior, **optional})

    @property
    def _networks(self) -> nn.ModuleDict:
        return nn.ModuleDict({**dict(self.trained_jointly.items()), "fusion": self.fusion})

    def save(self, path: PathName) -> None:
        """Write matrices in float16. Vectors stay in float32, for the batch norm statistics."""
        state = self._networks.state_dict()
        tensors = {name: value.half() if value.ndim > 1 else value for name, value in state.items()}
        metadata = {"architecture": get_architecture(self.prior), "record": self.record}
        save_tensors(path, "weights", WEIGHTS_VERSION, tensors, metadata)

    @classmethod
    def read(cls, path: PathName | None = None, network: nn.Module | None = None) -> Self:
        """Return trainable networks. A custom architecture requires an instance as ``network``."""
        tensors, metadata = load_tensors(resolve_weights_path(path), "weights", WEIGHTS_VERSION)
        try:
            sizes = read_architecture(metadata)
            if (name := sizes.pop("name")) != _BUILT_IN_ARCHITECTURE and network is None:
                raise FormatError(f"{path}: is for the network {name}. Pass one as `network`.")
            with torch.random.fork_rng([]):  # initialization must not advance the global generator
                torch.default_generator.manual_seed(0)
                prior = PriorNetwork(**sizes) if network is None else deepcopy(network)
                fusion = LinearFusion() if "fusion.votes" in tensors else UNetFusionV1()
                has_cascade = any(key.startswith("cascade.") for key in tensors)
                weights = cls(
                    prior, fusion, metadata["record"], RefinerCascade() if has_cascade else None
                )
            networks = weights._networks
            networks.load_state_dict(
                tensors | select_missing_tensors(metadata, networks.state_dict())
            )
        except (KeyError, RuntimeError, TypeError) as error:
            raise FormatError(f"{path}: its tensors do not match the network.") from error
        return weights


def resolve_weights_path(path: PathName | None) -> Path:
    """Resolve a weights file or a training output directory. None selects the shipped file."""
    if path is None:
        return SHIPPED
    path = expand_user_path(path).absolute()
    if not path.is_dir():
        return path
    if not (path / SHIPPED.name).is_file():
        raise FormatError(f"{path}: is a directory without {SHIPPED.name}. Pass a weights file.")
    return path / SHIPPED.name


def training_record(path: PathName | None) -> Mapping[str, Any]:
    """Return a weights file's training metadata: its tracks, singers, files and runs."""
    return load_tensors(resolve_weights_path(path), "weights", WEIGHTS_VERSION)[1]["record"]


def load_weights(
    path: PathName | None, device: torch.device, network: nn.Module | None = None
) -> Weights:
    """Return networks for inference on ``device``. They are cached until the file changes."""
    path = resolve_weights_path(path)
    return _load_for_inference(
        path, path.stat().st_mtime_ns if path.exists() else 0, device, network
    )


@lru_cache(maxsize=4)
def _load_for_inference(
    path: Path, mtime_ns: int, device: torch.device, network: nn.Module | None
) -> Weights:
    weights = Weights.read(path, network)
    networks = weights._networks.eval().requires_grad_(False)
    for layer in networks.modules():
        if isinstance(layer, ResidualConvBlock):
            layer.fold_norm()
    networks.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return weights
