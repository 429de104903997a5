"""The benchmark's jobs, input sizes and peers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

DURATIONS_S: dict[str, Sequence[float]] = {
    "clip": [5],
    "song": [240],
    "folder": [4 + (index * 37 % 100) / 20 for index in range(100)],
    "long": [40 * 60],
    "hours": [3 * 3600],
}
LIBRARIES = {"2k": (2048, 24), "3k": (3000, 240), "20k": (20_000, 240)}  # song count, duration_s
SIZES = (*DURATIONS_S, *LIBRARIES)
DEFAULT_SIZES = ("clip", "song", "folder", "long", "2k", "3k")

_BOTH = ("python", "command")
_INTERFACES = {
    "separate": _BOTH,
    "melody": ("python",),
    "transcribe": _BOTH,
    "score": _BOTH,
    "score_all": ("python",),
    "index": _BOTH,
    "sweep": ("command",),
    "sweep10": ("command",),
    "search": _BOTH,
    "nmf": ("python",),
    "help": ("command",),
}
JOBS = tuple(_INTERFACES)
_STREAMING_COMMANDS = ("separate", "transcribe", "index")  # the only jobs that run on "hours"


class Peer(NamedTuple):
    """Another implementation, and the cases in which it is timed."""

    package: str
    job: str
    interface: str
    sizes: Sequence[str]


PEERS = {
    "nn_filter": Peer("librosa", "separate", "command", ("clip", "song")),
    "htdemucs": Peer("demucs", "separate", "python", ("clip", "song")),
    "melodia": Peer("essentia", "melody", "python", ("clip", "song", "folder")),
    "mir_eval": Peer("mir_eval", "score", "python", ("clip", "song")),
    "scikit_learn": Peer("sklearn", "nmf", "python", ("",)),
}


class Case(NamedTuple):
    """One row of the table."""

    job: str
    interface: str  # "python" times one call after a warm-up; "command" times a whole process
    size: str  # empty for a job without input files

    @property
    def peer_name(self) -> str | None:
        for name, peer in PEERS.items():
            if (peer.job, peer.interface) == (self.job, self.interface) and self.size in peer.sizes:
                return name
        return None


def list_cases(jobs: Sequence[str], sizes: Sequence[str]) -> Iterator[Case]:
    """Yield each valid combination of a job, an interface and a size."""
    for job in jobs:
        valid_sizes = [size for size in sizes if (size in LIBRARIES) == (job == "search")]
        if job in ("score_all", "sweep10"):  # these measure per-clip overhead
            valid_sizes = [size for size in valid_sizes if size == "folder"]
        for size in [""] if job in ("nmf", "help") else valid_sizes:
            for interface in _INTERFACES[job]:
                if size != "hours" or (interface == "command" and job in _STREAMING_COMMANDS):
                    yield Case(job, interface, size)


def build_command(job: str, root: Path, output: Path, device: str) -> list[str]:
    """Return the interpreter arguments that run ``job`` as a command on the inputs in ``root``."""
    if job in ("sweep", "sweep10"):
        overrides = [f"dataset.root='{root}/stems'", f"results='{output}'", f"device={device}"]
        if job == "sweep10":
            overrides.append("separator.tau=" + ",".join(str(n / 50) for n in range(1, 11)))
        return ["-m", "sepmelody.run", "--multirun", "dataset=folder", *overrides]
    arguments = {
        "help": ["--help"],
        "score": ["evaluate", f"{root}/stems", f"{root}/stems"],
        "search": ["search", f"{root}/index", f"{root}/hum.wav", "--device", device],
    }.get(job, [job, f"{root}/songs", "-o", str(output), "--device", device])
    return ["-m", "sepmelody", *arguments]
