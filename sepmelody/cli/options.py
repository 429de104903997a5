"""Command-line options that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from sepmelody.errors import SettingsError
from sepmelody.runtime.paths import expand_user_path
from sepmelody.separation.registry import BUILT_IN_SEPARATORS, DEFAULT_SEPARATOR
from sepmelody.settings import FORMATS, LYRICS_MODEL, QUALITIES, ModelSettings

type AddCommand = Callable[..., ArgumentParser]
BATCH_EPILOG = "A file that fails is reported and skipped; the exit status is then 1."


def parse_path(text: str) -> Path:
    """Parse a path argument. A shell does not expand ``~`` in quotes or after ``=``."""
    try:
        return expand_user_path(text)
    except SettingsError as error:
        raise ArgumentTypeError(str(error)) from error


def add_separator_option(parser: ArgumentParser) -> None:
    names = [name for name, entry in BUILT_IN_SEPARATORS.items() if not entry.needs_references]
    parser.add_argument(
        "--separator",
        metavar="NAME",
        help=f"{', '.join(names)}; a plug-in's name, or an import path such as my_module:separate; "
        "a directory of precomputed stems; or a quoted command with {input} and {output} "
        f"(default: {DEFAULT_SEPARATOR})",
    )


def add_device_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, cuda:1, ... (default: cuda if available)"
    )


def add_format_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=FORMATS,
        default=FORMATS[0],
        help="audio format: wav is 32-bit float; the others are attenuated if they would clip",
    )


def add_player_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--player",
        action="store_true",
        help="also write player.html, which mixes, slows down and loops the stems in a browser",
    )


def add_lyrics_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group('lyrics (requires: pip install "sepmelody[lyrics]")')
    group.add_argument(
        "--lyrics",
        type=parse_path,
        metavar="FILE",
        help="one song's lyrics as plain text; adds them to the score, and writes words.csv, "
        "lyrics.lrc and ultrastar.txt",
    )
    group.add_argument(
        "--lyrics-model",
        metavar="NAME_OR_DIR",
        help=f"a CTC speech model for the lyrics' language (default: {LYRICS_MODEL}, for English)",
    )
    group.add_argument(
        "--language", metavar="CODE", help="for numerals and syllabification: en, de, es, ..."
    )


def add_batch_options(parser: ArgumentParser) -> None:
    """Add the options that :func:`sepmelody.cli.batch.process_songs` reads."""
    parser.add_argument(
        "inputs",
        nargs="+",
        type=parse_path,
        metavar="PATH",
        help="audio or video files, or directories to search recursively",
    )
    parser.add_argument(
        "-o", "--out", type=parse_path, required=True, help="each song is written to OUT/<name>"
    )
    add_device_option(parser)
    add_separator_option(parser)
    group = parser.add_argument_group("the source-filter model")
    group.add_argument(
        "--preset",
        help="a variant of the model, as for --separator: network (no EM, so faster), "
        "classic (no weights), published (the original model), ...",
    )
    group.add_argument(
        "--quality",
        choices=QUALITIES,
        help=f"fast runs only the first refiner (default: {ModelSettings.quality})",
    )
    for flag, help_text in {
        "--weights": "weights from `sepmelody train`",
        "--segments": "one song's vocal segments: Audacity labels, or a CSV of start and end in s",
    }.items():
        group.add_argument(flag, type=parse_path, metavar="FILE", help=help_text)
    group.add_argument(
        "--pitch",
        type=parse_path,
        action="append",
        metavar="FILE",
        help="one song's vocal pitch: a CSV of time in s and f0 in Hz, with 0 if unvoiced, "
        "or a MIDI file. `separate` takes one per singer, and writes a stem for each",
    )
