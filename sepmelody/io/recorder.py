"""The subprocess that reads the microphone: ``recorder.py SECONDS [DEVICE]``.

It prints one line of JSON, with the format or an error, and then float32 samples. A thread would
drop samples, because importing torch holds the GIL for too long.
"""

import json
import queue
import sys
from typing import Any

lazy import sounddevice

_READ_TIMEOUT_S = 5


def record_to_stdout(duration_s: float, device: str) -> None:
    """Record from ``device``, or from the default input if it is empty."""
    try:
        devices = sounddevice.query_devices()  # resolves the lazy import, which loads PortAudio
    except ImportError:
        return _print_header(error='Recording needs an extra: pip install "sepmelody[listen]"')
    except OSError:
        return _print_header(error="Recording needs PortAudio. Debian: apt install libportaudio2")
    if not (inputs := [info for info in devices if info["max_input_channels"]]):
        return _print_header(error="No microphone was found. Plug one in, or pass a query file.")

    blocks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    try:
        index_or_name = int(device) if device.isdecimal() else device or None
        info = sounddevice.query_devices(index_or_name, "input")
        sample_rate = round(info["default_samplerate"])
        channel_count = min(info["max_input_channels"], 2)
        stream = sounddevice.RawInputStream(
            *(sample_rate, 0, info["index"], channel_count, "float32"),
            callback=lambda block, *_: blocks.put(bytes(block)),
        )
        stream.start()
    except (ValueError, OverflowError, sounddevice.PortAudioError) as error:
        name = f"the microphone {device!r}" if device else "the default microphone"
        cause = str(error).splitlines()[0].rstrip(":")
        choices = "; ".join(f"{info['index']}: {info['name']}" for info in inputs)
        return _print_header(error=f"Cannot open {name} ({cause}). --microphone takes: {choices}")

    _print_header(name=info["name"], sample_rate=sample_rate, channel_count=channel_count)
    remaining_bytes = duration_s * sample_rate * channel_count * 4
    while remaining_bytes > 0:  # a broken pipe or a timeout raises, which also ends the process
        remaining_bytes -= sys.stdout.buffer.write(blocks.get(timeout=_READ_TIMEOUT_S))
        sys.stdout.buffer.flush()


def _print_header(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    record_to_stdout(float(sys.argv[1]), "".join(sys.argv[2:]))
