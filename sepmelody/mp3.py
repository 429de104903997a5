"""MP3 encoding through libsndfile.

The libmp3lame encoder in av 19.2 raises ``MemoryError`` on its final flush for many inputs, and
delays its output by 529 samples at sample rates of 24 kHz or less.
"""

import base64
import io
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
lazy import av
lazy import soundfile
lazy import soxr

_PREVIEW_SAMPLE_RATE = 44_100
_PREVIEW_BIT_RATES = {1: 80_000, 2: 128_000}  # by channel count


def open_mp3_encoder(
    file: int | IO[bytes], sample_rate: int, channel_count: int, bit_rate: int
) -> soundfile.SoundFile:
    """Open a gapless, constant-bit-rate encoder on a seekable, empty file or file descriptor.

    ``bit_rate`` is in bit/s, and is rounded to the nearest that ``sample_rate`` supports.
    """
    # libsndfile maps compression_level 0 to 1 linearly onto the MPEG version's bit rate range.
    if sample_rate >= 32_000:
        min_bit_rate, max_bit_rate = 32_000, 320_000
    elif sample_rate >= 16_000:
        min_bit_rate, max_bit_rate = 8_000, 160_000
    else:
        min_bit_rate, max_bit_rate = 8_000, 64_000
    return soundfile.SoundFile(
        file,
        "w",
        sample_rate,
        channel_count,
        format="MP3",
        closefd=False,
        compression_level=max(max_bit_rate - bit_rate, 0) / (max_bit_rate - min_bit_rate),
        bitrate_mode="CONSTANT",
    )


def encode_id3_tag(metadata: Mapping[str, str]) -> bytes:
    """Return a UTF-8 ID3v2.4 tag to prepend to MP3 frames. libsndfile writes only Latin-1 tags."""
    buffer = io.BytesIO()
    options = {"fflags": "+bitexact", "write_xing": "0"}
    with av.open(buffer, "w", "mp3", container_options=options) as container:
        container.metadata.update(metadata)
        container.add_stream("mp3")
        container.start_encoding()
    return buffer.getvalue()


def encode_preview(samples: NDArray[Any], sample_rate: int) -> tuple[str, float]:
    """Return (channels, samples) as base64 MP3, and the divisor (>= 1) that prevented clipping."""
    peak = max(float(np.abs(samples).max(initial=0)), 1)
    if len(samples := samples / peak) > 2:
        samples = samples.mean(0, keepdims=True)
    frames = np.ascontiguousarray(samples.T, np.float32)
    buffer, bit_rate = io.BytesIO(), _PREVIEW_BIT_RATES[len(samples)]
    with open_mp3_encoder(buffer, _PREVIEW_SAMPLE_RATE, len(samples), bit_rate) as encoder:
        encoder.write(soxr.resample(frames, sample_rate, _PREVIEW_SAMPLE_RATE))
    return base64.b64encode(buffer.getvalue()).decode(), peak


def encode_data_uri(samples: NDArray[Any], sample_rate: int) -> str:
    return f"data:audio/mpeg;base64,{encode_preview(samples, sample_rate)[0]}"
