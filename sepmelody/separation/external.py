"""A separator that runs another program, which may be installed in its own environment."""

import math
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from sepmelody.errors import AudioError, SettingsError
from sepmelody.io.decode import load
from sepmelody.io.encode import save_audio
from sepmelody.runtime.parallel import raise_if_cancelled
from sepmelody.separation.interface import Estimate, Needs
from sepmelody.separation.precomputed import PrecomputedStems, find_sibling_stems
from sepmelody.types import Audio

_PLACEHOLDER = re.compile(r"\{(input|input_directory|output)\}")
_INPUT_NAME = "mixture"  # fixed, so that no song's name can be parsed as an option or a stem
_POLL_INTERVAL_S = 0.2
_TERMINATION_TIMEOUT_S = 5
_LOG_TAIL_LINES = 5


@dataclass(frozen=True)
class ExternalCommand:
    """Runs ``arguments`` once per song, without a shell, and returns the stems that it wrote.

    In each argument, ``{input}`` is replaced by a WAV file of the mixture, ``{input_directory}`` by
    a directory that contains only that file, and ``{output}`` by an empty directory.
    """

    arguments: Sequence[str]
    timeout_s: float | None = None  # per song

    needs = Needs(channels=2)

    def __post_init__(self) -> None:
        if isinstance(self.arguments, str) or not isinstance(self.arguments, Sequence):
            raise SettingsError(f"arguments is {self.arguments!r}. Use a list of strings.")
        for argument in self.arguments:
            if not isinstance(argument, str | int | float | os.PathLike):
                raise SettingsError(f"The argument {argument!r} is not text. In YAML, quote it.")
        arguments = tuple(os.path.expanduser(str(argument)) for argument in self.arguments)
        object.__setattr__(self, "arguments", arguments)
        placeholders = set(_PLACEHOLDER.findall(" ".join(arguments)))
        if "output" not in placeholders or len(placeholders) < 2:
            raise SettingsError(
                f"The command {shlex.join(arguments)!r} must contain {{output}}, and "
                "{input} or {input_directory}."
            )
        if self.timeout_s is not None and not self.timeout_s > 0:
            raise SettingsError(f"timeout_s is {self.timeout_s}. Use a positive number, or None.")
        if shutil.which(arguments[0]) is None:
            raise SettingsError(f"{arguments[0]} is not an executable file, or is not on the PATH.")

    @classmethod
    def from_string(cls, command: str) -> Self:
        """Split ``command`` at unquoted spaces. Variables, globs and pipes are not interpreted."""
        try:
            arguments = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
        except ValueError as error:
            raise SettingsError(f"Cannot parse the command {command!r}: {error}.") from error
        return cls(arguments)

    def __call__(self, mixture: Audio) -> Estimate:
        # Tools clip or normalize input above full scale. The gain is undone on the stems.
        peak = max(float(mixture.samples.abs().max()), 1.0)
        with TemporaryDirectory(prefix="sepmelody-") as directory:
            input_path = Path(directory, "input", f"{_INPUT_NAME}.wav")
            output_directory, log_path = Path(directory, "output"), Path(directory, "log.txt")
            output_directory.mkdir()
            save_audio(input_path, Audio(mixture.samples.cpu() / peak, mixture.sample_rate))
            self._run_program(input_path, output_directory, log_path)
            vocals_path = PrecomputedStems(output_directory).match_vocals_file([_INPUT_NAME, ""])
            if vocals_path is None:
                names = ", ".join(sorted(path.name for path in output_directory.rglob("*.*")))
                cause = f"wrote {names or 'nothing'} to {{output}}, but no vocals.* or *_vocals.*"
                raise self._create_error(cause, log_path)
            stems = {name: load(path) for name, path in find_sibling_stems(vocals_path).items()}
        if "backing_vocals" in stems:  # the convention of `find_stems`
            stems["lead"] = stems.pop("vocals")
        return Estimate(stems={k: Audio(v.samples * peak, v.sample_rate) for k, v in stems.items()})

    def _run_program(self, input_path: Path, output_directory: Path, log_path: Path) -> None:
        paths = {
            "input": input_path,
            "input_directory": input_path.parent,
            "output": output_directory,
        }
        command = [_PLACEHOLDER.sub(lambda m: str(paths[m[1]]), text) for text in self.arguments]
        deadline = time.monotonic() + (self.timeout_s or math.inf)
        try:
            with log_path.open("wb") as log:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
        except OSError as error:
            raise SettingsError(f"Cannot run {command[0]}: {error.strerror}.") from error
        try:
            while not _wait_for_exit(process, _POLL_INTERVAL_S):
                raise_if_cancelled()
                if time.monotonic() > deadline:
                    raise self._create_error(f"exceeded timeout_s={self.timeout_s:g}", log_path)
        finally:
            process.terminate()  # unlike a kill, a launcher can forward this to its child
            if not _wait_for_exit(process, _TERMINATION_TIMEOUT_S):
                process.kill()
                process.wait()
        if process.returncode:
            raise self._create_error(f"exited with status {process.returncode}", log_path)

    def _create_error(self, cause: str, log_path: Path) -> AudioError:
        lines = log_path.read_text("utf-8", "replace").strip().splitlines()[-_LOG_TAIL_LINES:]
        log_tail = "\n".join([" Its output ends with:", *lines]) if lines else ""
        return AudioError(f"{self.arguments[0]} {cause}.{log_tail}")


def _wait_for_exit(process: subprocess.Popen[bytes], timeout_s: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout_s)
    return process.returncode is not None
