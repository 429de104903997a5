"""Microphone input. This module does not import torch, so that recording starts without delay."""

import json
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

from sepmelody.errors import MicrophoneError
from sepmelody.io import recorder
from sepmelody.types import Array

_CRASH_MESSAGE = "No microphone was found: PortAudio failed to start. Check the audio settings."


class Microphone:
    """An input device that records from construction on, for at most ``max_duration_s``.

    ``device`` is a PortAudio device index or a substring of its name. None selects the default.
    """

    def __init__(self, max_duration_s: float, device: str | None = None) -> None:
        command = [sys.executable, "-P", recorder.__file__, str(max_duration_s), device or ""]
        # The audio libraries print a warning for every device that the machine lacks.
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        assert self._process.stdout is not None
        self._pipe = self._process.stdout
        try:
            header = json.loads(self._pipe.readline() or "{}")
            if "name" not in header:
                raise MicrophoneError(header.get("error", _CRASH_MESSAGE))
        except BaseException:
            self.close()
            raise
        self.name: str = header["name"]
        self.sample_rate: int = header["sample_rate"]
        self.channel_count: int = header["channel_count"]

    def read_blocks(self, sample_count: int) -> Iterator[Array]:
        """Yield contiguous (channels, sample_count) blocks until the recording ends."""
        byte_count = 4 * sample_count * self.channel_count
        while len(data := self._pipe.read(byte_count)) == byte_count:
            yield np.frombuffer(data, np.float32).reshape(sample_count, self.channel_count).T

    def stop(self) -> None:
        """Release the device. This method is thread-safe."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Stop recording, and discard the unread samples."""
        self.stop()
        self._pipe.close()
