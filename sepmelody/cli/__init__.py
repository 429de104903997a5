"""The ``sepmelody`` command. Subcommands import torch lazily, so that ``--help`` is fast."""

import argparse
import errno
import io
import logging
import signal
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from sepmelody import __version__
from sepmelody.cli import analyze, demo, report, search, separate, train, transcribe
from sepmelody.errors import SepmelodyError
from sepmelody.runtime.device import tune_process

log = logging.getLogger("sepmelody")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sepmelody",
        description="Singing-voice separation, melody transcription and query by humming.",
        epilog="Example: sepmelody separate song.mp3 -o separated",
    )
    parser.add_argument("--version", action="version", version=f"sepmelody {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (separate, transcribe, analyze, search, demo, report, train):
        module.register_commands(commands.add_parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0, 1 after a failure, or 130 if interrupted."""
    arguments = build_parser().parse_args(argv)
    handler = logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return int(arguments.run(arguments))
    except SepmelodyError as error:
        log.error("error: %s", error)
        return 1
    except KeyboardInterrupt:
        log.error("Interrupted.")
        return 130
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


class _PipeOutput(io.FileIO):
    """Discards writes to a closed pipe, so that ``| head -1`` does not abort a batch."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports EINVAL
                raise
            return len(data)


def _wrap_output(stream: TextIO | None) -> TextIO | None:
    """Return a stream that ignores a broken pipe and escapes unencodable file names."""
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    if stream.isatty():
        stream.reconfigure(errors="backslashreplace")
        return stream
    buffer = io.BufferedWriter(_PipeOutput(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)


def launch() -> None:
    """The console entry point: configure the process, run :func:`main`, and exit."""
    # SIGTERM raises KeyboardInterrupt, so that partially written files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout, sys.stderr = _wrap_output(sys.stdout), _wrap_output(sys.stderr)
    tune_process()
    sys.exit(main())
