"""Decoding of any audio or video file that FFmpeg supports."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from pathlib import Path

import av
import torch
from av.container import InputContainer
from torch import Tensor

from sepmelody.errors import AudioError, NotMediaError
from sepmelody.io.integrity import FrameDecoder, read_bytes
from sepmelody.io.stream import BLOCK_SAMPLES, AudioStream, Tags
from sepmelody.types import Audio, PathName

# FFmpeg would open the files that a playlist lists, or block on a live playlist.
_PLAYLIST_FORMATS = {"concat", "dash", "hls", "imf", "sdp", "vobsub", "webm_dash_manifest"}
_SCRIPT_FORMATS = {"sbg"}  # text from which FFmpeg would synthesize hours of audio
_CONTAINER_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": ",".join(av.formats_available - _PLAYLIST_FORMATS - _SCRIPT_FORMATS),
}
_MAX_AAC_FRAME_SAMPLES = 2048
_CHECKSUMMED_CODECS = ("ape", "flac", "tta", "wavpack")
_CONTENT_SIGNATURES = {  # explain why a file has no decodable audio, from its first bytes
    rb"\Z": "the file is empty",
    rb"\0+\Z": "it starts with zeros, as an incomplete download does",
    rb"\W*(EXTM3U|ffconcat|playlist)": "it is a playlist: pass the files that it lists",
    rb"\W*<(!doctype|html|head|body|\?xml)": "it is an HTML or XML page: download the audio again",
    rb"\s*\{\s*\"": "it is JSON, possibly a server's error response",
    rb"version https://git-lfs": "it is a Git LFS pointer: run `git lfs pull`",
    rb"PK\x03\x04|\x1f\x8b|Rar!|7z\xbc\xaf": "it is an archive: extract it first",
    rb"MThd": "it is a MIDI file, which contains no recorded audio",
    rb".{4}ftyp": "it is an MP4 file without its index, so it is truncated or corrupt",
    rb"RIFF|RF64|FORM|fLaC|OggS|ID3|caff|\x1aE\xdf\xa3": "it is truncated or corrupt",
}


def load(path: PathName, *, stream: int | None = None) -> Audio:
    """Decode a whole file at its native sample rate. ``stream`` is the audio stream's index."""
    with open_audio(path, stream=stream) as audio_stream:
        return audio_stream.read()


@contextmanager
def open_audio(path: PathName, *, stream: int | None = None) -> Iterator[AudioStream]:
    """Open a file for reading in blocks. Corruption after the first frame raises on iteration."""
    path = Path(os.path.expanduser(path))
    with _open_container(path) as container:
        av_stream = _select_stream(path, container, stream)
        if av_stream.cctx.name in _CHECKSUMMED_CODECS:
            av_stream.cctx.options = {"err_detect": "crccheck+explode"}
        decoder = FrameDecoder(path, container, av_stream)
        frames = iter(decoder)
        if (first := next(frames, None)) is None:
            cause = _identify_content(path) or "no frame is valid"
            raise NotMediaError(f"{path}: has no audio that can be decoded ({cause}).")
        blocks = _convert_frames(chain([first], frames), first)
        duration_s = decoder.declared_duration_s
        if "mp4" in container.format.name and duration_s:
            padding = max(av_stream.cctx.frame_size, min(first.samples, _MAX_AAC_FRAME_SAMPLES))
            blocks = _trim_padding(blocks, round(duration_s * first.rate), padding)
        # Ogg stores the tags on the stream. In other formats, the stream's title is a track name.
        metadata = (av_stream if container.format.name == "ogg" else container).metadata
        tags = {name.lower(): _clean_tag(value) for name, value in metadata.items()}
        yield AudioStream(
            str(path),
            first.rate,
            first.layout.nb_channels,
            blocks,
            duration_s or (container.duration or 0) / av.time_base / decoder.byte_fraction or None,
            first.layout.name,
            *(tags.get(name) or None for name in Tags._fields),
        )


def _clean_tag(value: str) -> str:
    """Strip whitespace, and the surrogate escapes that av returns for invalid UTF-8."""
    return value.encode("utf-8", "ignore").decode().strip()


def _open_container(path: Path) -> InputContainer:
    if not os.path.isfile(path):
        cause = "is a directory or device, not a file" if os.path.exists(path) else "no such file"
        raise AudioError(f"{path}: {cause}.")
    try:
        # FFmpeg would parse "name:" at the start of a relative path as a protocol.
        return av.open(str(path.absolute()), container_options=_CONTAINER_OPTIONS)
    except PermissionError as error:
        raise AudioError(f"{path}: cannot be opened as audio ({error.strerror}).") from error
    except av.FFmpegError as error:
        cause = _identify_content(path) or str(error.strerror)
        raise NotMediaError(f"{path}: cannot be opened as audio ({cause}).") from error


def _identify_content(path: Path) -> str | None:
    header = read_bytes(path, 256)
    signatures = _CONTENT_SIGNATURES.items()
    return next((text for regex, text in signatures if re.match(b"(?is)" + regex, header)), None)


def _select_stream(path: Path, container: InputContainer, index: int | None) -> av.AudioStream:
    streams = container.streams.audio
    if len(streams) <= (index or 0):
        ordinal = "" if index is None else f" number {index + 1}"
        raise NotMediaError(f"{path}: has no audio stream{ordinal}.")
    defaults = (stream for stream in streams if stream.disposition & av.stream.Disposition.default)
    selected = next(defaults, streams[0]) if index is None else streams[index]
    if selected.cctx is None:
        raise NotMediaError(f"{path}: has no audio that can be decoded.")
    return selected


def _convert_frames(frames: Iterable[av.AudioFrame], first: av.AudioFrame) -> Iterator[Tensor]:
    """Convert to float32 at the rate and layout of ``first``, which concatenated files change."""
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.rate)):
        # Worker threads would persist until garbage collection, and deadlock a forked child.
        resampler = av.AudioResampler("flt", first.layout, first.rate, BLOCK_SAMPLES, threads=1)
        for frame in chain(run, [None]):
            for block in resampler.resample(frame):
                yield torch.from_numpy(block.to_ndarray().reshape(block.samples, -1)).T


def _trim_padding(blocks: Iterable[Tensor], length: int, max_padding: int) -> Iterator[Tensor]:
    """Drop the samples after ``length``, unless there are more than ``max_padding`` of them."""
    sample_count, excess_blocks = 0, list[Tensor]()
    for block in blocks:
        remaining_count = max(length - sample_count, 0)
        sample_count += block.shape[-1]
        if remaining_count:
            yield block[:, :remaining_count]
        if sample_count > length:
            excess_blocks.append(block[:, remaining_count:])
        if sample_count > length + max_padding:
            yield from excess_blocks
            excess_blocks.clear()
