"""The file format of a fit. Loading never imports or executes code that the file names."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from torch import Tensor

from sepmelody.errors import FormatError, SettingsError
from sepmelody.io.files import load_tensors, save_tensors
from sepmelody.models.guidance import Guide
from sepmelody.models.parameters import Axes, Parameters, Posterior, Structure
from sepmelody.models.regularizers import Leaps, Smoothness, Sparsity
from sepmelody.models.source_models import NMF, GaussianMixture, InstantaneousMixture, Noise
from sepmelody.types import PathName

COMPONENT_TYPES: dict[str, dict[str, type]] = {
    "voice_model": {"imm": InstantaneousMixture, "gmm": GaussianMixture},
    "music_model": {"nmf": NMF},
    "unvoiced_model": {"noise": Noise},
    "transitions": {"leaps": Leaps},
    "penalties": {"sparsity": Sparsity, "smoothness": Smoothness},
}
"""The built-in choices for each field of ``Structure``, by their names in files and configs."""

_TYPES_BY_NAME = {name: cls for types in COMPONENT_TYPES.values() for name, cls in types.items()}
_CONTENT_TYPE, _VERSION = "fit", 1


def save_fit(path: PathName, parameters: Parameters, posterior: Posterior, history: Tensor) -> None:
    hz, midi, frame_rate = parameters.axes
    tensors = {f"parameters.{name}": values for name, values in parameters.tensors.items()}
    tensors |= {f"posterior.{name}": values for name, values in posterior._asdict().items()}
    tensors |= {"history": history, "hz": hz, "midi": midi}
    structure = {name: _encode_component(x) for name, x in vars(parameters.structure).items()}
    metadata = {"structure": structure, "frame_rate": frame_rate}
    if parameters.guide is not None:
        tensors["guide"], metadata["guide_measured"] = parameters.guide
    tensors = {name: x.clone() for name, x in tensors.items()}  # safetensors rejects shared memory
    save_tensors(path, _CONTENT_TYPE, _VERSION, tensors, metadata)


def load_fit(path: PathName, overrides: Mapping[str, Any]) -> tuple[Parameters, Posterior, Tensor]:
    tensors, metadata = load_tensors(path, _CONTENT_TYPE, _VERSION)
    if unknown := overrides.keys() - {field.name for field in fields(Structure)}:
        raise SettingsError(f"A fit has no component named {min(unknown)!r}.")

    def select_group(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}

    try:
        components = {
            name: _decode_component(encoded, name, path)
            for name, encoded in metadata["structure"].items()
            if name not in overrides
        }
        extra = select_group("parameters.")
        names = extra.keys() & {field.name for field in fields(Parameters)}
        guide = Guide(tensors["guide"], metadata["guide_measured"]) if "guide" in tensors else None
        parameters = Parameters(
            **{name: extra.pop(name) for name in names},
            extra=extra,
            structure=Structure(**components, **overrides),
            guide=guide,
            scales=Axes(tensors["hz"], tensors["midi"], metadata["frame_rate"]),
        )
        return parameters, Posterior(**select_group("posterior.")), tensors["history"]
    except (AttributeError, KeyError, TypeError) as error:
        raise FormatError(f"{path}: is a corrupt fit ({error!r}).") from error


def _encode_component(component: Any) -> Any:
    if component is None or isinstance(component, bool | int | float):
        return component
    if isinstance(component, tuple):
        return [_encode_component(item) for item in component]
    for name, component_type in _TYPES_BY_NAME.items():
        if type(component) is component_type:
            return {"part": name, **vars(component)}
    return {"foreign": getattr(component, "__name__", type(component).__name__)}


def _decode_component(encoded: Any, field_name: str, path: PathName) -> Any:
    if isinstance(encoded, list):
        return tuple(_decode_component(item, field_name, path) for item in encoded)
    if not isinstance(encoded, dict):
        return encoded
    if "foreign" in encoded:
        raise FormatError(
            f"{path}: was fitted with {encoded['foreign']}, a custom component that the file "
            f"does not contain. Pass it as Fit.load(path, {field_name}=...)."
        )
    return _TYPES_BY_NAME[encoded.pop("part")](**encoded)
