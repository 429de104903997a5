"""Detection of truncation, corruption and timestamp gaps during decoding.

FFmpeg's duration is often an estimate from the file size, so the declared length is parsed from
``header``, the bytes before the first audio packet.
"""

import logging
import re
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from sepmelody.errors import AudioError
from sepmelody.io.stream import BLOCK_SAMPLES

log = logging.getLogger(__name__)
_MP4, _MATROSKA = "mov,mp4,m4a,3gp,3g2,mj2", "matroska,webm"
_EXACT_DURATION_FORMATS = ("aiff", "ape", "au", "avi", "flac", _MP4, "ogg", "tta", "wv")
_UNTIMED_FORMATS = ("aac", "ac3", "eac3", "mp3", "wav")  # FFmpeg synthesizes their timestamps
_GAPLESS_FORMATS = ("flac", "ogg")  # timestamps count samples, so a discontinuity is data loss
_BROADCAST_FORMATS = ("mpeg", "mpegts", "ogg")
_NON_CONCATENABLE_FORMATS = ("aiff", "asf", "caf", "flv", _MP4, "tta", "voc", "w64", "wav")

_MAX_LOSS_S = 0.25  # exceeds every codec's delay and padding
_JITTER_S, _GAPLESS_JITTER_S = 0.1, 0.03
_MAX_BROADCAST_GAP_S = 10  # as in the ffmpeg command, a longer one starts a new recording
_FRAMES_AFTER_TAG = 3  # cover art can decode as one frame, but not as several
_TS_PACKET_SIZES = (188, 192, 204)  # plain, Blu-ray and error-corrected streams
_MAX_MATROSKA_OVERHEAD = 1024  # bytes between two packets of a valid file
_MIN_ZERO_FILL_BYTES = 4096  # more than any silent frame
_MAX_READ_BYTES = 16 << 20
_OGG_END_OF_STREAM = 4

# The bytes of a frame's header that determine its size.
_SIZE_KEYS = {"ac3": slice(4, 5), "eac3": slice(2, 4), "mp2": slice(3), "mp3": slice(3)}

_TAG_OR_PADDING = re.compile(rb"(?s)\0*+(ID3|TAG|APETAGEX|LYRICS|\xff.{12,37}(Xing|Info)|\Z)")
_MP3_FRAME_COUNT = re.compile(rb"(?s)(?:(?:Xing|Info)\0{3}[\x01\x03\x05\x07\x0f]|VBRI.{10})(.{4})")
_BIT_REVERSAL = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_parse_little_endian = partial(int.from_bytes, byteorder="little")
# Each pattern captures the declared number of bytes after the end of its match.
_SIZE_FIELDS: dict[bytes, Callable[[bytes], float]] = {
    rb"RIFF.{4}WAVE.*data(.{4})\Z": _parse_little_endian,
    rb"RIFF(.{4})(?=AVI )": _parse_little_endian,
    rb"(?:RF|BW)64.{24}(.{8})": _parse_little_endian,
    rb"(?=riff.{12}(.{8}))": _parse_little_endian,  # Wave64
    rb"(?=0&\xb2u.*?\xa1\xdc\xab\x8c.{36}(.{8}))": _parse_little_endian,  # ASF
    rb"caff.*data(.{8})(?=.{4}\Z)": int.from_bytes,
    rb"\x1aE\xdf\xa3.{,64}?\x18S\x80g\x01(.{7})": int.from_bytes,  # Matroska
    rb"(?=FLV.*?\x08filesize\0(.{8}))": lambda double: struct.unpack(">d", double)[0],
}


class FrameDecoder:
    """A single-pass iterable of frames that fills gaps with silence and raises on data loss.

    ``declared_duration_s`` (0 if unknown) and ``byte_fraction`` (the file's size over its declared
    size) are valid after the first frame.
    """

    def __init__(self, path: Path, container: InputContainer, stream: av.AudioStream) -> None:
        self._path, self._container, self._stream = path, container, stream
        self._format = container.format.name
        self._header_size = self._packets_end = 0  # byte offsets
        self._lost_bytes = 0  # since the last decoded frame
        self._size_key = _SIZE_KEYS.get(stream.cctx.codec.canonical_name, slice(0))
        self._size_counts = Counter[tuple[bytes, int]]()  # by size key and frame size
        self._last_frame = b""
        self.declared_duration_s, self.byte_fraction = 0.0, 1.0

    def __iter__(self) -> Iterator[av.AudioFrame]:
        is_timed = self._format not in _UNTIMED_FORMATS
        is_gapless = self._format in _GAPLESS_FORMATS
        jitter_s = _GAPLESS_JITTER_S if is_gapless else _JITTER_S
        max_gap_s = _MAX_BROADCAST_GAP_S if self._format in _BROADCAST_FORMATS else np.inf
        origin_s: float | None = None  # the timestamp of the first sample
        position_s = lost_s = 0.0
        gaps: list[tuple[float, float]] = []
        for frame, frame_bytes in self._decode_frames():
            frame_s, gap_s = frame.samples / frame.rate, 0.0
            if not position_s:
                position_s = self._get_audio_delay(frame)
                self._parse_header(position_s)
                yield from _generate_silence(position_s, frame)
            elif self._lost_bytes and not is_timed:
                gap_s = round(self._lost_bytes / frame_bytes) * frame_s
            if is_timed and (timestamp_s := frame.time) is not None:
                drift_s = timestamp_s - position_s - (origin_s or 0)
                if origin_s is None or not -_JITTER_S <= drift_s <= max_gap_s:
                    origin_s = timestamp_s - position_s  # the start of a concatenated part
                elif drift_s > (frame_s / 2 if self._lost_bytes else jitter_s):
                    gap_s = drift_s
            if gap_s:
                lost_s += gap_s if self._lost_bytes or is_gapless else 0
                if lost_s > _MAX_LOSS_S:
                    raise AudioError(f"{self._path}: is corrupt near {position_s:.1f} s.")
                gaps.append((position_s, gap_s))
                yield from _generate_silence(gap_s, frame)
            position_s += gap_s + frame_s
            self._lost_bytes = 0
            yield frame
        if position_s:
            self._check_completeness(position_s)
        if gaps:
            message = "%s: has gaps or corrupt frames, first near %.1f s. Silence fills %.2f s."
            log.warning(message, self._path, gaps[0][0], sum(gap_s for _, gap_s in gaps))

    def _parse_header(self, delay_s: float) -> None:
        header = read_bytes(self._path, self._header_size)
        self.byte_fraction = _compute_byte_fraction(self._path, header)
        if duration_s := _get_declared_duration(self._container, self._stream, header):
            self.declared_duration_s = delay_s + duration_s

    def _check_completeness(self, decoded_s: float) -> None:
        path, format = self._path, self._format
        if format in _NON_CONCATENABLE_FORMATS and _has_second_header(path, self._packets_end):
            cause = f"is several concatenated files; FFmpeg reads only the first {decoded_s:.1f} s"
            raise AudioError(f"{path}: {cause}. Join them in an audio editor.")
        expected_s = max(self.declared_duration_s, decoded_s / self.byte_fraction)
        if expected_s - decoded_s > min(_MAX_LOSS_S, max(expected_s / 4, 0.1)):
            durations = f"it declares about {expected_s:.1f} s and contains {decoded_s:.1f} s"
            # A FLAC trimmed by stream copy keeps its old header, and AVI counts empty packets.
            if format not in ("flac", "avi") or self._lost_bytes or self.byte_fraction < 1:
                raise AudioError(f"{path}: is corrupt or truncated: {durations}.")
            log.warning("%s: may have been trimmed: %s.", path, durations)
        elif format == "ogg" and _has_invalid_last_ogg_page(path):
            raise AudioError(f"{path}: is corrupt or truncated after {decoded_s:.1f} s.")
        elif (self._lost_bytes and format != "mp3") or self._ends_inside_frame():  # MP3 has tags
            log.warning("%s: cannot be decoded past %.1f s, and may be truncated.", path, decoded_s)

    def _ends_inside_frame(self) -> bool:
        """Detect truncation and zero fill in a stream that declares no duration."""
        if self.declared_duration_s:
            return False
        frame, zero_count = self._last_frame, _count_trailing_zeros(self._path)
        is_zero_filled = zero_count >= _MIN_ZERO_FILL_BYTES
        if self._format == "mpegts":
            end = self._path.stat().st_size - (zero_count if is_zero_filled else 0)
            # The last bytes of a complete packet may be zero too.
            return all(-end % size > 2 * is_zero_filled for size in _TS_PACKET_SIZES)
        if is_zero_filled:
            return frame.endswith(bytes(2))
        return any(
            key == frame[self._size_key] and len(frame) < size and count > _FRAMES_AFTER_TAG
            for (key, size), count in self._size_counts.items()
        )

    def _record_frame(self, frame: bytes) -> None:
        if frame.strip(b"\0"):
            self._last_frame = frame
            self._size_counts[frame[self._size_key], len(frame)] += 1

    def _decode_frames(self) -> Iterator[tuple[av.AudioFrame, float]]:
        """Yield each frame and its encoded size. Tags between concatenated files are not a loss."""
        is_mp3, is_untimed = self._format == "mp3", self._format in _UNTIMED_FORMATS
        tag_countdown = 0
        try:
            for packet in self._read_packets():
                if self._size_key.stop and not self.declared_duration_s:
                    self._record_frame(bytes(packet))
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    frames, lost_bytes = [], packet.size
                else:  # the MP3 decoder skips leading zeros without an error
                    lost_bytes = packet.size - len(bytes(packet).lstrip(b"\0")) if is_mp3 else 0
                self._lost_bytes += lost_bytes
                is_suspect = is_untimed and packet.size and (lost_bytes or not frames)
                if is_suspect and _TAG_OR_PADDING.match(bytes(packet)):
                    tag_countdown = _FRAMES_AFTER_TAG
                if tag_countdown:
                    self._lost_bytes, tag_countdown = 0, tag_countdown - bool(frames)
                for frame in frames:
                    assert isinstance(frame, av.AudioFrame)
                    yield frame, max(packet.size - lost_bytes, 1) / len(frames)
        except av.error.PatchWelcomeError as error:
            cause = "changes its format mid-stream, which FFmpeg does not support"
            raise AudioError(f"{self._path}: {cause}. Split it.") from error
        except av.FFmpegError as error:
            cause = f"is corrupt or truncated ({error.strerror})"
            raise AudioError(f"{self._path}: {cause}.") from error

    def _read_packets(self) -> Iterator[av.Packet[Any]]:
        # FFmpeg silently skips corrupt Matroska data. The offsets of all streams' packets show it.
        is_matroska = self._format == _MATROSKA
        for packet in _demux_streams(self._container, [] if is_matroska else [self._stream]):
            if (offset := packet.pos) is not None:
                if not self._packets_end:
                    self._header_size = offset
                elif is_matroska and offset - self._packets_end > _MAX_MATROSKA_OVERHEAD:
                    self._lost_bytes += offset - self._packets_end
                self._packets_end = max(self._packets_end, offset) + packet.size
            if not is_matroska or packet.stream_index == self._stream.index:
                yield packet

    def _get_audio_delay(self, first: av.AudioFrame) -> float:
        """Return the seconds from the start of the video, if any, to the ``first`` audio frame."""
        starts_s = [
            float(video.start_time * video.time_base)
            for video in self._container.streams.video
            if video.start_time is not None
            and video.time_base
            and not video.disposition & av.stream.Disposition.attached_pic
        ]
        return max(first.time - min(starts_s), 0) if starts_s and first.time is not None else 0


def _demux_streams(
    container: InputContainer, streams: list[av.AudioStream]
) -> Iterator[av.Packet[Any]]:
    while True:
        with suppress(av.error.BlockingIOError):  # MPEG-TS returns EAGAIN in a run of zeros
            yield from container.demux(*streams)
            return


def _generate_silence(duration_s: float, template: av.AudioFrame) -> Iterator[av.AudioFrame]:
    for remaining_count in range(round(duration_s * template.rate), 0, -BLOCK_SAMPLES):
        size = min(remaining_count, BLOCK_SAMPLES) * template.layout.nb_channels
        frame = av.AudioFrame.from_ndarray(np.zeros((1, size), np.float32), "flt", template.layout)
        frame.rate = template.rate
        yield frame


def read_bytes(path: Path, size: int = _MAX_READ_BYTES, offset: int = 0) -> bytes:
    """Read ``size`` bytes, but at most 16 MiB, from ``offset``."""
    with path.open("rb") as file:
        file.seek(max(offset, 0))
        return file.read(min(size, _MAX_READ_BYTES))


def _count_trailing_zeros(path: Path) -> int:
    size = end = path.stat().st_size
    while end:
        start = max(end - (1 << 16), 0)
        if data := read_bytes(path, end - start, start).rstrip(b"\0"):
            return size - start - len(data)
        end = start
    return size


def _get_declared_duration(
    container: InputContainer, stream: av.AudioStream, header: bytes
) -> float:
    """Return the duration in seconds that the file declares for ``stream``, or 0 if unknown."""
    format, time_base = container.format.name, stream.time_base or 0
    if format == "mp3" and (match := _MP3_FRAME_COUNT.search(header[-2048:])):
        frame_count = int.from_bytes(match[1]) - 3  # excludes the encoder's delay and padding
        return max(frame_count, 0) * stream.cctx.frame_size / stream.cctx.rate
    if format == _MATROSKA:  # stores end times, and the container's is its longest stream's
        end_s = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
        if clock := re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", "")):
            end_s = end_s or 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
        return max(end_s - float((stream.start_time or 0) * time_base), 0)
    return float((stream.duration or 0) * time_base) if format in _EXACT_DURATION_FORMATS else 0


def _compute_byte_fraction(path: Path, header: bytes) -> float:
    """Return the fraction of the declared bytes that are present, or 1 if none are declared."""
    for pattern, parse_size in _SIZE_FIELDS.items():
        if match := re.match(pattern, header, re.DOTALL):
            size = parse_size(match[1])
            # Programs that write to a pipe store 0, or a value near the field's maximum.
            if 0 < size < 1 << 48 and size // 65536 not in (0x7FFF, 0x8000, 0xFFFF):
                return min(max(path.stat().st_size - match.end(), 1) / size, 1)
    return 1


def _has_second_header(path: Path, offset: int) -> bool:
    """Return whether the file's magic number occurs again after ``offset``."""
    magic = read_bytes(path, 12)  # bytes 4 to 8 are often a size
    pattern = b"(?s)" + re.escape(magic[:4]) + b".{4}" + re.escape(magic[8:])
    return bool(re.search(pattern, read_bytes(path, offset=offset)))


def _has_invalid_last_ogg_page(path: Path) -> bool:
    """Check the last page, because FFmpeg derives an Ogg file's duration from valid pages only."""
    tail = read_bytes(path, offset=path.stat().st_size - (1 << 20))
    page = b"".join(tail.rpartition(b"OggS\0")[1:]).ljust(27, b"\xff")
    size = 27 + page[26] + sum(page[27 : 27 + page[26]])
    # Ogg's CRC-32 is zlib's, with the bits of each byte reversed and no inversion.
    payload = (page[:22] + bytes(4) + page[26:size]).translate(_BIT_REVERSAL)
    checksum = ~zlib.crc32(payload, 0xFFFFFFFF) & 0xFFFFFFFF
    is_valid = checksum == int.from_bytes(page[22:26].translate(_BIT_REVERSAL))
    is_last = len(page) == size or page[5] & _OGG_END_OF_STREAM
    return page.startswith(b"OggS") and not (is_valid and is_last)
