"""Identifies the separator, settings and weights of a run, and reads the stems of a past run."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import fields, is_dataclass, replace
from functools import partial
from numbers import Number
from os import PathLike

import torch
from torch.nn.functional import pad

from sepmelody import __version__
from sepmelody.dsp.blocks import SampleQueue
from sepmelody.dsp.resample import resample_blocks
from sepmelody.io.decode import open_audio
from sepmelody.outputs.manifest import Provenance, StoredStems
from sepmelody.pipeline.chunking import SeparatedChunk
from sepmelody.runtime.hashing import hash_file, hash_json
from sepmelody.separation.external import ExternalCommand
from sepmelody.separation.interface import MelodyExtractor, ReadsStemFiles, Separator
from sepmelody.separation.registry import BUILT_IN_SEPARATORS
from sepmelody.types import Audio, Melody, Segment

_GAIN_TOLERANCE = 0.02


def compute_provenance(
    separator: Separator,
    extractor: MelodyExtractor,
    segments: Sequence[Segment] | None,
    melodies: Sequence[Melody | None],
) -> Provenance:
    """Return an identity that is stable across processes, devices and weights file locations."""
    weights = " ".join(map(hash_file, extractor.weights_paths))
    if isinstance(separator, ReadsStemFiles):
        return Provenance(str(separator.stems_path), weights=weights)
    name = _get_qualified_name(separator)
    external_names: list[str] = []
    settings = _describe_value(separator, external_names)
    # Presets share a class. With other settings, the first entry of that class gives the name.
    entries = {key: entry for key, entry in BUILT_IN_SEPARATORS.items() if entry.target == name}
    presets = [key for key in entries if _describe_value(entries[key].resolve(), []) == settings]
    name = next(iter(presets or entries), name)
    f0_hz = [pitch and [pitch.times.tolist(), pitch.signed_f0_hz.tolist()] for pitch in melodies]
    inputs = [__version__, _describe_value(extractor, external_names), segments, f0_hz]
    # Code outside this package can change without notice, so its output is never up to date.
    return Provenance(name, settings, weights, "" if external_names else hash_json(inputs))


def _get_qualified_name(value: object) -> str:
    value = value.func if isinstance(value, partial) else value
    definition = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    return f"{definition.__module__}.{definition.__qualname__}"


def _describe_value(value: object, external_names: list[str]) -> str:
    """Return a repr without addresses, default fields or weights paths.

    The names of functions and classes that run other packages' code are appended to
    ``external_names``.
    """
    if isinstance(value, Number | str | PathLike | None):
        return str(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(_describe_value(item, external_names) for item in value)}]"
    name = _get_qualified_name(value)
    is_built_in = name.startswith("sepmelody.")
    if not is_built_in or isinstance(value, ExternalCommand):
        external_names.append(name)
    if is_dataclass(value):
        items = {f.name: getattr(value, f.name) for f in fields(value) if f.init}
        defaults = {f.name: f.default for f in fields(value) if is_built_in}
    else:  # only scalar attributes, as others may be large or refer back to `value`
        state = value.keywords if isinstance(value, partial) else getattr(value, "__dict__", {})
        items = {k: v for k, v in state.items() if isinstance(v, Number | str) and k[0] != "_"}
        defaults = {}
    arguments = [
        f"{key}={text}"
        for key, item in items.items()
        if not (is_built_in and key == "weights")
        and (text := _describe_value(item, external_names))
        != (_describe_value(defaults[key], []) if key in defaults else None)
    ]
    return f"{name.rpartition('.')[2] if is_built_in else name}({', '.join(arguments)})"


def attach_stored_stems(
    chunks: Iterable[SeparatedChunk], stems: StoredStems, sample_rate: int
) -> Iterator[SeparatedChunk]:
    """Yield ``chunks`` with stems streamed from files, in the format and gain of the mixture."""
    with ExitStack() as stack:
        queues = []
        for path in (stems.vocals_path, stems.accompaniment_path):
            stream = stack.enter_context(open_audio(path))
            blocks = resample_blocks(stream, stream.channel_count, stream.sample_rate, sample_rate)
            queues.append(SampleQueue(blocks, stream.channel_count))
        for chunk in chunks:
            channel_count, length = chunk.mixture.samples.shape
            blocks = (queue.read(length) for queue in queues)
            signals = torch.stack([pad(block, (0, length - block.shape[-1])) for block in blocks])
            if signals.shape[1] != channel_count:
                signals = signals.mean(1, keepdim=True).repeat(1, channel_count, 1)
            # Integer and lossy formats are attenuated if they would clip.
            gain = float(chunk.mixture.samples.norm() / signals.sum(0).norm())
            if 1 + _GAIN_TOLERANCE < gain < torch.inf:
                signals *= gain
            vocals, accompaniment = (Audio(samples, sample_rate) for samples in signals)
            yield replace(chunk, vocals=vocals, accompaniment=accompaniment)
