"""Lossy codec augmentation of all source types, so that artifacts do not predict the target."""

import io

import av
import numpy as np
import soundfile
from numpy.random import Generator

from sepmelody.dsp.resample import resample_array
from sepmelody.mp3 import open_mp3_encoder
from sepmelody.training.recordings import SAMPLE_RATE
from sepmelody.types import Array

_CHUNK_LENGTH = 12 * SAMPLE_RATE
_BYPASS_PROBABILITY = 0.55
_AAC_PRIMING_SAMPLES = 1024  # ADTS does not signal them to the decoder
# Each codec's container, sample rate, and minimum and maximum bit rate per channel.
_FORMATS = {
    "libmp3lame": ("mp3", 44_100, 40_000, 80_000),
    "libopus": ("ogg", 48_000, 32_000, 64_000),
    "aac": ("adts", 44_100, 32_000, 80_000),
}
CODECS = ("vorbis", *_FORMATS)


def transcode_random_chunks(samples: Array, rng: Generator) -> Array:
    """Return a copy of (channels, samples) with a random codec applied to some of its chunks."""
    samples = samples.copy()
    for start in range(0, samples.shape[1] - SAMPLE_RATE, _CHUNK_LENGTH):
        if rng.random() > _BYPASS_PROBABILITY:
            chunk = samples[:, start : start + _CHUNK_LENGTH]
            chunk[:] = transcode(chunk.astype(np.float32), str(rng.choice(CODECS)), rng.random())
    return samples


def transcode(samples: Array, codec: str, quality: float) -> Array:
    """Encode and decode (channels, samples) without delay, at a ``quality`` from 0 to 1."""
    scale, file = max(np.abs(samples).max(), 1e-6) / 0.7, io.BytesIO()
    if codec == "vorbis":  # PyAV's wheels lack libvorbis
        level = 1 - 0.5 * quality
        soundfile.write(file, samples.T / scale, SAMPLE_RATE, format="OGG", compression_level=level)
        file.seek(0)
        decoded = soundfile.read(file, dtype="float32", always_2d=True)[0].T
    else:
        container, rate, min_bit_rate, max_bit_rate = _FORMATS[codec]
        bit_rate = len(samples) * (min_bit_rate + quality * (max_bit_rate - min_bit_rate))
        resampled = resample_array(samples / scale, SAMPLE_RATE, rate)
        _encode_samples(file, resampled, codec, round(bit_rate / 16_000) * 16_000)
        file.seek(0)
        with av.open(file, "r") as source:
            decoded = np.concatenate([frame.to_ndarray() for frame in source.decode(audio=0)], 1)
        delay = _AAC_PRIMING_SAMPLES if container == "adts" else 0
        decoded = resample_array(decoded[:, delay:], rate, SAMPLE_RATE)
    decoded = np.pad(decoded, [(0, 0), (0, max(samples.shape[1] - decoded.shape[1], 0))])
    return scale * decoded[:, : samples.shape[1]]


def _encode_samples(file: io.BytesIO, samples: Array, codec: str, bit_rate: int) -> None:
    (container, rate, *_), layout = _FORMATS[codec], ("mono", "stereo")[len(samples) - 1]
    if container == "mp3":  # PyAV's MP3 encoder fails to flush on some inputs
        with open_mp3_encoder(file, rate, len(samples), bit_rate) as encoder:
            encoder.write(samples.T)
        return
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), format="fltp", layout=layout)
    frame.sample_rate = rate
    with av.open(file, "w", format=container) as output:
        options = {"aac_coder": "fast"} if codec == "aac" else {"compression_level": "3"}
        stream = output.add_stream(codec, rate, options, layout=layout)
        assert isinstance(stream, av.AudioStream)
        stream.cctx.bit_rate = bit_rate
        output.mux([*stream.encode(frame), *stream.encode(None)])
