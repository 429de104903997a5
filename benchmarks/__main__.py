"""Time each job through the Python API and the command line, and print a Markdown table."""

import sys
from argparse import ArgumentParser
from pathlib import Path

from benchmarks.cases import DEFAULT_SIZES, JOBS, SIZES, list_cases
from benchmarks.runner import generate_table
from sepmelody.errors import SepmelodyError


def main() -> None:
    parser = ArgumentParser(
        prog="python -m benchmarks",
        description=f"{__doc__} Install sepmelody[peers] to time the peers too.",
        epilog="The default sizes take 20 minutes on two cores, 6 GB of disk and 12 GB of memory.",
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, help="default: all")
    parser.add_argument(
        "--sizes",
        nargs="+",
        choices=SIZES,
        default=DEFAULT_SIZES,
        help="5 s, 4 minutes, 100 clips, 40 minutes and 3 hours; then the song counts of a search "
        f"(default: {' '.join(DEFAULT_SIZES)})",
    )
    parser.add_argument(
        "--songs",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="recordings to cut the inputs from (default: synthetic songs)",
    )
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1, ... (default: cpu)")
    parser.add_argument(
        "--peer-python",
        default=sys.executable,
        metavar="PYTHON",
        help="the interpreter of an environment with essentia, which has no Python 3.15 build "
        "(default: this interpreter)",
    )
    arguments = parser.parse_args()
    cases = list(list_cases(arguments.jobs, arguments.sizes))
    try:
        for line in generate_table(cases, arguments.device, arguments.songs, arguments.peer_python):
            print(line, flush=True)
    except SepmelodyError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
