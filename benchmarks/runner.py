"""Runs each case in a subprocess, and formats the table.

This module imports no large library, because Linux includes a parent's memory in a child's peak.
"""

import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

from benchmarks.cases import DURATIONS_S, PEERS, Case, build_command
from sepmelody.errors import SepmelodyError, SettingsError

_MAXRSS_PER_GB = 1e9 if sys.platform == "darwin" else 1e9 / 1024
_HEADER = ("job", "interface", "input", "seconds", "x real time", "peak GB", "peer", "speedup")
_REPEAT_THRESHOLD_S = 5.0  # a shorter command runs twice, because cold caches dominate its time
# Peers with no Python 3.15 build, and the standalone script that times each.
_PEER_SCRIPTS = frozendict(melodia=Path(__file__).with_name("melodia.py"))


class Measurement(NamedTuple):
    """The wall time and peak memory of one run."""

    time_s: float
    peak_gb: float


def generate_table(
    cases: Sequence[Case], device: str, recordings: Sequence[Path], peer_python: str
) -> Iterator[str]:
    """Yield the lines of a Markdown table, each as soon as it is measured.

    ``peer_python`` is the interpreter that runs the peers in ``_PEER_SCRIPTS``.
    """
    if shutil.which(peer_python) is None:
        raise SettingsError(f"--peer-python {peer_python}: is not an executable file.")
    yield _format_row(_HEADER)
    yield "|---" * len(_HEADER) + "|"
    with TemporaryDirectory(prefix="sepmelody-") as directory:
        for case in cases:
            root = Path(directory, case.size)
            if not root.exists():
                _run_python(["-m", "benchmarks.inputs", case.size, root, *recordings])
            time_s, peak_gb = measure_case(case, None, root, device)
            peer, speedup = case.peer_name or "", ""
            python = peer_python if peer in _PEER_SCRIPTS else sys.executable
            if peer and not _is_installed(PEERS[peer].package, python):
                peer += ": not installed"
            elif peer:
                baseline = measure_case(case, peer, root, device, python)
                peer += f": {baseline.time_s:.3g} s, {baseline.peak_gb:.1f} GB"
                speedup = f"{baseline.time_s / time_s:.1f} times as fast"
            audio_s = sum(DURATIONS_S.get(case.size, ()))
            speed = f"{audio_s / time_s:.0f}" if audio_s else ""
            yield _format_row([*case, f"{time_s:.3g}", speed, f"{peak_gb:.2f}", peer, speedup])


def measure_case(
    case: Case, peer: str | None, root: Path, device: str, python: str = sys.executable
) -> Measurement:
    """Time sepmelody, or ``peer`` if given, on the inputs in ``root``."""

    def measure_once() -> Measurement:
        with TemporaryDirectory(dir=root) as directory:
            output = Path(directory, "output")
            arguments: Sequence[str | Path]
            if peer in _PEER_SCRIPTS:
                arguments = [_PEER_SCRIPTS[peer], root]
            elif peer is None and case.interface == "command":
                arguments = build_command(case.job, root, output, device)
            else:
                arguments = ["-m", "benchmarks.jobs", peer or case.job, root, output, device]
            measurement, stdout = _run_python(arguments, python)
        if case.interface == "command":
            return measurement
        return measurement._replace(time_s=float(stdout.split()[-1]))

    first = measure_once()
    is_short = case.size == "clip" or first.time_s < _REPEAT_THRESHOLD_S
    return min(first, measure_once()) if case.interface == "command" and is_short else first


def _format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _is_installed(package: str, python: str) -> bool:
    script = f"import importlib.util; print(importlib.util.find_spec({package!r}) is not None)"
    return _run_python(["-c", script], python)[1].strip() == "True"


def _run_python(
    arguments: Sequence[str | Path], python: str = sys.executable
) -> tuple[Measurement, str]:
    """Run the interpreter, and return its measurement and its standard output."""
    command = [python, *map(str, arguments)]
    with TemporaryFile("w+") as stdout, TemporaryFile("w+", errors="replace") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        peak_gb = _wait_for_exit(process)
        measurement = Measurement(time.perf_counter() - start, peak_gb)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SepmelodyError(f"{' '.join(command)} failed:\n{stderr.read()[-2000:]}")
        return measurement, stdout.read()


def _wait_for_exit(process: subprocess.Popen[bytes]) -> float:
    """Return the process's peak memory in GB, or NaN on Windows, which has no ``os.wait4``."""
    if not hasattr(os, "wait4"):
        process.wait()
        return math.nan
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss / _MAXRSS_PER_GB
