"""The acoustic model: frame-wise letter log-probabilities from a CTC speech recognizer."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy import transformers
lazy from huggingface_hub import try_to_load_from_cache

from sepmelody.dsp.resample import StreamResampler
from sepmelody.errors import SettingsError
from sepmelody.melody.segments import merge_segments
from sepmelody.pipeline import SeparatedChunk
from sepmelody.runtime.batch_executor import run_on_device
from sepmelody.runtime.device import has_native_bfloat16
from sepmelody.types import Array, Segment

FRAME_RATE = 50
INACTIVE_LOG_PROB = -20.0  # of every letter, in frames without vocal activity
_WINDOW_FRAMES = 14 * FRAME_RATE  # output frames per forward pass
_CONTEXT_FRAMES = FRAME_RATE  # additional input on each side of a window
_MARGIN_S = 1.0  # around each vocal segment, to include consonants and spoken words
_PADDING_MULTIPLE_S = 2  # torch caches tens of megabytes on a CPU for each distinct input length
_NO_CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"


class Emissions(NamedTuple):
    """CTC log-probabilities at ``FRAME_RATE``. Shapes are (frames,) unless stated."""

    letters: Array  # (frames, letters), for the letters that occur in the lyrics
    blank: Array
    space: Array  # the word delimiter
    best_letter: Array  # the maximum over the model's alphabet


def _create_progress_bar(factory: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Create a tqdm bar that is drawn only if stderr is a terminal."""
    return factory(*args, **{**kwargs, "disable": kwargs.get("disable") or None})


@contextmanager
def _configure_transformers() -> Iterator[None]:
    """Override the global settings of transformers while a model loads, then restore them."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR)  # it warns about training-only weights
    tqdm_hook = transformers.logging.set_tqdm_hook(_create_progress_bar)
    # For a model without safetensors, transformers would ask the hub to open a conversion PR.
    previous_value = os.environ.get(_NO_CONVERSION_VARIABLE)
    os.environ[_NO_CONVERSION_VARIABLE] = "1"
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(tqdm_hook)
        if previous_value is None:
            os.environ.pop(_NO_CONVERSION_VARIABLE, None)
        else:
            os.environ[_NO_CONVERSION_VARIABLE] = previous_value


class CTCModel:
    """A CTC model from the Hugging Face hub or a directory. ``alphabet`` maps letters to ids."""

    @_configure_transformers()
    def __init__(self, name: str) -> None:
        is_path = os.path.isabs(name) or name.startswith(".") or os.path.isdir(name)
        try:
            if is_path and not os.path.isfile(os.path.join(name, "config.json")):
                raise ValueError("it is not a directory with a config.json")
            # A cached model loads without any network request.
            is_local = is_path or isinstance(try_to_load_from_cache(name, "model.safetensors"), str)
            options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": is_local}
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
            self._preprocess = transformers.AutoFeatureExtractor.from_pretrained(name, **options)
            self._network, loading_info = transformers.AutoModelForCTC.from_pretrained(
                name, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **options
            )
            if any("head" in key for key in loading_info["missing_keys"]):
                raise ValueError("it has no trained CTC head")
        except Exception as error:  # the hub client also raises its HTTP library's exceptions
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise SettingsError(
                f"Cannot load the lyrics model {name}: {cause}. Specify the hub name or directory "
                "of a CTC speech model with safetensors weights."
            ) from error
        ids = {token: index for token, index in tokenizer.get_vocab().items() if len(token) == 1}
        self.blank_id: int = tokenizer.pad_token_id
        self.space_id: int = ids.pop(getattr(tokenizer, "word_delimiter_token", " "), self.blank_id)
        self.alphabet: dict[str, int] = {token.lower(): ids[token] for token in sorted(ids)}
        self.sample_rate: int = self._preprocess.sampling_rate

    def compute_log_probs(self, vocals: Array, device: torch.device) -> Tensor:
        """Map (samples,) at ``sample_rate`` to (frames, tokens) at ``FRAME_RATE``."""
        padded = np.pad(vocals, (0, -len(vocals) % (_PADDING_MULTIPLE_S * self.sample_rate)))
        inputs = self._preprocess(padded, sampling_rate=self.sample_rate, return_tensors="pt")
        log_probs = run_on_device(device, self._run_batch, dict(inputs))
        # The model's hop may be longer than 1 / FRAME_RATE, and the model drops its last frame.
        model_rate = 1 / round(len(padded) / self.sample_rate / (len(log_probs) + 0.5), 2)
        frames = torch.arange(len(vocals) * FRAME_RATE // self.sample_rate)
        return log_probs[(frames * (model_rate / FRAME_RATE)).long().clamp_max(len(log_probs) - 1)]

    @torch.inference_mode()
    def _run_batch(self, batch: Sequence[dict[str, Tensor]], device: torch.device) -> list[Tensor]:
        network = self._network.to(device)
        with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bfloat16(device)):
            outputs = [network(**{key: item[key].to(device) for key in item}) for item in batch]
        return [output.logits[0].float().log_softmax(-1).cpu() for output in outputs]


@lru_cache(1)
def load_ctc_model(name: str) -> CTCModel:
    return CTCModel(name)


class EmissionExtractor:
    """Computes emissions from a stream of chunks, buffering about one window of the vocals."""

    def __init__(self, model: CTCModel, letters: str, device: torch.device) -> None:
        self._model, self._device = model, device
        self._token_ids = [*(model.alphabet[c] for c in letters), model.blank_id, model.space_id]
        self._hop_length = model.sample_rate // FRAME_RATE
        self._resampler: StreamResampler | None = None
        self._buffer, self._buffer_start = np.zeros(0, np.float32), 0  # the start is in frames
        self._segments: list[Segment] = []
        self._windows: list[Array] = []

    def add_chunk(self, chunk: SeparatedChunk) -> None:
        vocals, _ = chunk.get_stems()
        if self._resampler is None:
            self._resampler = StreamResampler(vocals.sample_rate, self._model.sample_rate)
        self._segments = merge_segments([*self._segments, *(chunk.segments or ())])
        mono = vocals.numpy().mean(0, dtype=np.float32, keepdims=True)
        self._buffer = np.append(self._buffer, self._resampler.process(mono))
        while self._frame_count >= (len(self._windows) + 1) * _WINDOW_FRAMES + _CONTEXT_FRAMES:
            self._process_window()

    def finalize_emissions(self) -> Emissions:
        """Return the emissions of the whole song. Call once, after the last chunk."""
        if self._resampler is not None:
            self._buffer = np.append(self._buffer, self._resampler.flush())
        while self._frame_count >= len(self._windows) * _WINDOW_FRAMES:
            self._process_window()
        columns = np.concatenate(self._windows)[: self._frame_count]
        return Emissions(columns[:, :-3], *columns[:, -3:].T)

    @property
    def _frame_count(self) -> int:
        return self._buffer_start + len(self._buffer) // self._hop_length

    def _process_window(self) -> None:
        start = len(self._windows) * _WINDOW_FRAMES
        stop = min(start + _WINDOW_FRAMES, self._frame_count)
        window = np.full((_WINDOW_FRAMES, len(self._token_ids) + 1), INACTIVE_LOG_PROB, np.float32)
        window[:, -3] = 0  # inactive frames emit the blank
        if active := self._find_active_frames(start, stop):
            first = max(active.start - _CONTEXT_FRAMES, self._buffer_start)
            bounds = np.array([first, active.stop + _CONTEXT_FRAMES]) - self._buffer_start
            vocals = self._buffer[slice(*bounds * self._hop_length)]
            log_probs = self._model.compute_log_probs(vocals, self._device).numpy()
            log_probs = log_probs[active.start - first : active.stop - first]
            rows = window[active.start - start : active.stop - start]
            rows[:, :-1] = log_probs[:, self._token_ids]
            rows[:, -1] = log_probs[:, list(self._model.alphabet.values())].max(-1)
        self._windows.append(window)
        next_start = min(start + _WINDOW_FRAMES - _CONTEXT_FRAMES, self._frame_count)
        self._buffer = self._buffer[(next_start - self._buffer_start) * self._hop_length :]
        self._buffer_start = next_start

    def _find_active_frames(self, start: int, stop: int) -> range:
        """Return the smallest range that covers the vocal segments within frames [start, stop)."""
        spans = []
        for start_s, end_s in self._segments:
            first = max(math.floor((start_s - _MARGIN_S) * FRAME_RATE), start)
            if first < (last := min(math.ceil((end_s + _MARGIN_S) * FRAME_RATE), stop)):
                spans.append((first, last))
        return range(spans[0][0], spans[-1][1]) if spans else range(0)
