"""Block-wise audio encoding."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

import av
from torch import Tensor
lazy import soundfile

from sepmelody.errors import OutputError, SettingsError
from sepmelody.io.decode import open_audio
from sepmelody.io.files import replace_surrogates, reserve_temporary_path, write_atomically
from sepmelody.io.stream import BLOCK_SAMPLES, AudioStream, Tags
from sepmelody.mp3 import encode_id3_tag, open_mp3_encoder
from sepmelody.runtime.paths import expand_user_path
from sepmelody.settings import FORMATS
from sepmelody.types import Audio, PathName

log = logging.getLogger(__name__)
_ENCODINGS = {  # container, codec, sample format, maximum channel count
    "wav": ("wav", "pcm_f32le", "flt", 64),
    "flac": ("flac", "flac", "s32", 8),
    "mp3": ("mp3", "libmp3lame", "fltp", 2),
    "m4a": ("ipod", "aac", "fltp", 6),
}
_MAX_BIT_RATE_PER_CHANNEL = 128_000
_TARGET_PEAK = 0.999

type _EncodeFrame = Callable[[av.AudioFrame | None], None]  # None flushes the encoder


def save_audio(path: PathName, audio: Audio) -> float:
    """Write ``audio`` in the format of the suffix, and return the gain that prevented clipping."""
    stream = AudioStream.from_audio(audio)
    return write_stems([expand_user_path(path)], ([block] for block in stream), stream)


def write_stems(
    paths: Sequence[Path], blocks: Iterable[Sequence[Tensor]], stream: AudioStream
) -> float:
    """Write ``paths`` atomically with an :class:`AudioWriter`, and return its gain."""
    format = normalize_format(paths[0].suffix[1:])
    with ExitStack() as stack:
        partial_paths = [stack.enter_context(write_atomically(path)) for path in paths]
        with AudioWriter(partial_paths, format, stream, paths[0]) as writer:
            for stem_blocks in blocks:
                writer.write(stem_blocks)
    return writer.gain


def normalize_format(format: str) -> str:
    """Return ``format`` in lower case. Raise SettingsError if it cannot be written."""
    if format.lower() not in FORMATS:
        raise SettingsError(f"Cannot write {format!r} files: use one of {', '.join(FORMATS)}.")
    return format.lower()


class AudioWriter(ExitStack):
    """Writes several files in parallel, with the sample rate and channel layout of ``stream``.

    WAV is float and cannot clip. Other formats are transcoded from WAV on exit, and attenuated by
    a shared ``gain`` if any file would clip. Messages name ``display_path``.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        format: str,
        stream: AudioStream,
        display_path: Path,
        tags: Sequence[Tags] | None = None,
    ) -> None:
        super().__init__()
        self.paths, self.gain = paths, 1.0
        self._format, self._stream, self._display_path = format, stream, display_path
        self._tags = tags or [Tags()] * len(paths)

    def __enter__(self) -> Self:
        self._encoders = self.enter_context(self._open_files())
        return self

    def write(self, blocks: Sequence[Tensor]) -> None:
        """Append one float32 (channels, samples) block to each file."""
        with self._translate_errors():
            for encode, samples in zip(self._encoders, blocks, strict=True):
                for start in range(0, samples.shape[-1], BLOCK_SAMPLES):
                    encode(samples[:, start : start + BLOCK_SAMPLES])

    @contextmanager
    def _open_files(self) -> Iterator[list[Callable[[Tensor], None]]]:
        with ExitStack() as stack:
            wav_paths = self.paths
            if self._format != "wav":
                wav_paths = [stack.enter_context(reserve_temporary_path(p)) for p in wav_paths]
            files = ExitStack()
            try:
                with self._translate_errors():
                    encoders = [
                        files.enter_context(_open_encoder(path, self._stream, "wav", tags))
                        for path, tags in zip(wav_paths, self._tags, strict=True)
                    ]
                yield encoders
                with self._translate_errors():
                    files.close()
                    if self._format != "wav":
                        self._transcode_files(wav_paths)
            finally:
                with suppress(av.FFmpegError, OSError):  # would mask the original error
                    files.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            raise OutputError(f"Cannot write {self._display_path}: {error.strerror}.") from error
        except soundfile.LibsndfileError as error:
            raise OutputError(f"Cannot write {self._display_path}: {error.error_string}") from error

    def _transcode_files(self, wav_paths: Sequence[Path]) -> None:
        peak = max(map(_measure_peak, wav_paths))
        self.gain = _TARGET_PEAK / peak if peak > 1 else 1.0
        while True:
            for wav_path, path, tags in zip(wav_paths, self.paths, self._tags, strict=True):
                with (
                    open_audio(wav_path) as source,
                    _open_encoder(path, self._stream, self._format, tags) as encode,
                ):
                    for block in source:
                        encode(block * self.gain)
            # The overshoot of a lossy codec is known only after decoding.
            if self._format == "flac" or (peak := max(map(_measure_peak, self.paths))) <= 1:
                break
            self.gain *= 0.97 / peak
        if self.gain < 1:
            directory = self._display_path.parent
            log.warning("%s: applied a gain of %.4f to prevent clipping.", directory, self.gain)


def _measure_peak(path: Path) -> float:
    with open_audio(path) as stream:
        return max(float(block.abs().max()) for block in stream)


@contextmanager
def _open_encoder(
    path: Path, stream: AudioStream, format: str, tags: Tags
) -> Iterator[Callable[[Tensor], None]]:
    _, codec, _, max_channel_count = _ENCODINGS[format]
    if stream.layout and "channels" not in stream.layout and stream.channel_count > 2:
        input_layout = av.AudioLayout(stream.layout)
    else:
        input_layout = _get_default_layout(stream.channel_count)
    layout = input_layout if stream.channel_count <= max_channel_count else av.AudioLayout("stereo")
    if format == "m4a":  # players support only AAC's standard layouts
        layout = _get_default_layout(layout.nb_channels)
    rates = av.Codec(codec, "w").audio_rates or [stream.sample_rate]
    sample_rate = min((rate for rate in rates if rate >= stream.sample_rate), default=max(rates))
    if (sample_rate, layout.nb_channels) != (stream.sample_rate, stream.channel_count):
        message = "%s: %s is written at %d Hz in %s."
        log.warning(message, stream.name, format, sample_rate, layout.name)
    metadata = {key: replace_surrogates(tag) for key, tag in tags._asdict().items() if tag}
    open_file = _open_mp3_file if format == "mp3" else partial(_open_ffmpeg_file, format)
    with open_file(path, sample_rate, layout, metadata) as encode_frame:
        sample_count = 0

        def encode_block(block: Tensor) -> None:
            nonlocal sample_count
            interleaved = block.T.contiguous().view(1, -1).numpy()
            frame = av.AudioFrame.from_ndarray(interleaved, "flt", input_layout)
            frame.rate, frame.pts = stream.sample_rate, sample_count
            sample_count += frame.samples
            encode_frame(frame)

        yield encode_block
        encode_frame(None)


@contextmanager
def _open_ffmpeg_file(
    format: str, path: Path, sample_rate: int, layout: av.AudioLayout, metadata: dict[str, str]
) -> Iterator[_EncodeFrame]:
    container_name, codec, sample_format, _ = _ENCODINGS[format]
    muxer_options = {"wav": {"rf64": "auto"}, "m4a": {"movie_timescale": str(sample_rate)}}
    options = {"fflags": "+bitexact", **muxer_options.get(format, {})}
    with av.open(str(path.absolute()), "w", container_name, container_options=options) as container:
        container.metadata.update(metadata)
        stream = container.add_stream(codec, sample_rate, layout=layout, format=sample_format)
        assert isinstance(stream, av.AudioStream)
        stream.cctx.thread_count = 1  # worker threads would deadlock a forked child
        if format == "m4a":
            stream.cctx.bit_rate = _choose_bit_rate(sample_rate, layout)
            # The default coder of av 19.2 never returns on 16 kHz mono that starts with silence.
            stream.cctx.options = {"aac_coder": "twoloop"}
        if format == "flac":  # FFmpeg cannot parse its default frame size for 5.1 at 192 kHz
            stream.cctx.options = {"frame_size": "4096"}
        yield lambda frame: container.mux(stream.encode(frame))


@contextmanager
def _open_mp3_file(
    path: Path, sample_rate: int, layout: av.AudioLayout, metadata: dict[str, str]
) -> Iterator[_EncodeFrame]:
    resampler = av.AudioResampler("flt", layout, sample_rate, threads=1)
    channel_count, bit_rate = layout.nb_channels, _choose_bit_rate(sample_rate, layout)
    # libsndfile rewrites the start of its file on close, so the tag is prepended afterwards.
    with TemporaryFile(dir=path.parent, buffering=0) as untagged:
        with open_mp3_encoder(untagged.fileno(), sample_rate, channel_count, bit_rate) as encoder:

            def encode_frame(frame: av.AudioFrame | None) -> None:
                for block in resampler.resample(frame):
                    encoder.write(block.to_ndarray().reshape(block.samples, -1))

            yield encode_frame
        untagged.seek(0)
        with path.open("wb") as file:
            file.write(encode_id3_tag(metadata))
            shutil.copyfileobj(untagged, file)


def _choose_bit_rate(sample_rate: int, layout: av.AudioLayout) -> int:
    return min(_MAX_BIT_RATE_PER_CHANNEL, 4 * sample_rate) * layout.nb_channels


def _get_default_layout(channel_count: int) -> av.AudioLayout:
    """FFmpeg has default layouts for up to 8 channels. More channels are left unordered."""
    name = f"{channel_count}c" if channel_count <= 8 else f"{channel_count} channels"
    return av.AudioLayout(name)
