"""``sepmelody index`` and ``sepmelody search``."""

import json
import logging
import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing
from functools import partial
from pathlib import Path

from sepmelody.cli import options
from sepmelody.cli.options import parse_path
from sepmelody.errors import AudioError, SettingsError
from sepmelody.runtime.device import describe_device
from sepmelody.settings import FORMATS
lazy from sepmelody.cli.batch import describe_empty_inputs
lazy from sepmelody.io.encode import save_audio
lazy from sepmelody.io.microphone import Microphone
lazy from sepmelody.retrieval import live_query
lazy from sepmelody.retrieval.index import SongIndex
lazy from sepmelody.retrieval.interface import Matcher
lazy from sepmelody.retrieval.matches import Match, Matches
lazy from sepmelody.retrieval.melody_matcher import MelodyMatcher
lazy from sepmelody.retrieval.store import IndexStore
lazy from sepmelody.retrieval.symbolic_matcher import SymbolicMatcher
lazy from sepmelody.types import Audio, to_channels_first

log = logging.getLogger(__name__)
_METER_WIDTH, _METER_FLOOR_DB = 30, -60


def register_commands(add_command: options.AddCommand) -> None:
    parser = add_command(
        "index",
        help="create or update an index for query by humming",
        description="Index recordings and MIDI files. A repeated run adds only new and changed "
        "songs, and removes none.",
        epilog=options.BATCH_EPILOG,
    )
    parser.add_argument("songs", nargs="+", type=parse_path, metavar="PATH")
    parser.add_argument("-o", "--out", type=parse_path, required=True, help="the index file")
    actions = parser.add_mutually_exclusive_group()
    for flag, help_text in {
        "--remove": "remove these songs from the index",
        "--remove-missing": "remove only the songs whose files no longer exist",
        "--refresh": "reindex the songs that were indexed with another separator or other weights",
    }.items():
        actions.add_argument(flag, action="store_true", help=help_text)
    options.add_separator_option(parser)
    _add_matcher_options(parser)
    parser.set_defaults(run=run_index, features=None)

    parser = add_command(
        "search",
        help="find a song from a hummed or sung query",
        description="Rank the songs of an index for each query. A query should last at least 8 s, "
        "and may start anywhere in the song, in any key.",
        epilog="The exit status is 1 if a query cannot be read, or --listen records no melody.",
    )
    parser.add_argument("index", type=parse_path, metavar="INDEX", help="from `sepmelody index`")
    parser.add_argument("queries", nargs="*", metavar="QUERY", help="an audio or MIDI file")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="matches (default: 10)")
    parser.add_argument("--json", action="store_true", help="print one line of JSON per query")
    _add_matcher_options(parser)
    parser.add_argument("--features", help="for the symbolic matcher, such as power+d_power+chroma")
    group = parser.add_argument_group('live query (requires: pip install "sepmelody[listen]")')
    group.add_argument(
        "--listen",
        action="store_true",
        help="instead of QUERY, record until a match is decisive or the singing stops",
    )
    group.add_argument("--microphone", metavar="NAME_OR_NUMBER", help="default: the system's")
    group.add_argument("--save", type=parse_path, metavar="FILE", help="save the recorded query")
    parser.set_defaults(run=run_search, separator=None, exit_with_usage=parser.error)


def _add_matcher_options(parser: ArgumentParser) -> None:
    options.add_device_option(parser)
    parser.add_argument("--weights", type=parse_path, metavar="FILE", help="from `sepmelody train`")
    parser.add_argument(
        "--matcher",
        choices=["melody", "symbolic"],
        default="melody",
        help="symbolic is a less accurate published baseline; index and search with the same one",
    )


def _open_index(path: Path, arguments: Namespace) -> SongIndex:
    weights = arguments.weights and str(arguments.weights)
    matcher: Matcher = MelodyMatcher(weights=weights)
    if arguments.matcher == "symbolic":
        matcher = SymbolicMatcher(arguments.features or SymbolicMatcher.features, weights=weights)
    elif arguments.features:
        raise SettingsError("--features requires --matcher symbolic.")
    return SongIndex(path, matcher=matcher, model=arguments.separator, device=arguments.device)


def run_index(arguments: Namespace) -> int:
    index = _open_index(arguments.out, arguments)
    log.info("Running on %s.", describe_device(index.device))
    if arguments.remove or arguments.remove_missing:
        removed = index.remove(*arguments.songs, only_missing=arguments.remove_missing)
        if arguments.remove and not removed:
            paths = ", ".join(map(str, arguments.songs))
            raise SettingsError(f"{index.path} has no song at or under {paths}.")
        print(f"{len(removed)} removed from {index.path}")
        return 0
    report = index.add(*arguments.songs, refresh=arguments.refresh, progress=True)
    for path in report.voiceless:
        print(_sanitize_text(f"No vocals were detected in {path}"))
    print(report)
    if report.missing:
        message = "%d indexed files no longer exist, such as %s. --remove-missing removes them."
        log.info(message, len(report.missing), _sanitize_text(str(report.missing[0])))
    if report.other_analysis:
        message = "%d songs were indexed with another model. --refresh reindexes them."
        log.info(message, report.other_analysis)
    if not (report.added or report.known or report.failed):
        raise AudioError(describe_empty_inputs(arguments.songs))
    index.prepare()
    return int(bool(report.failed))


def run_search(arguments: Namespace) -> int:
    if arguments.listen == bool(arguments.queries):
        arguments.exit_with_usage("give either QUERY or --listen")
    if arguments.listen:
        return _run_live_search(arguments)
    if arguments.microphone or arguments.save:
        arguments.exit_with_usage("--microphone and --save require --listen")
    index = _open_index(arguments.index, arguments)
    status = 0
    log.info("Running on %s.", describe_device(index.device))
    for query in arguments.queries:
        try:
            _print_matches(query, index.search(query, top=arguments.top), arguments.json)
        except AudioError as error:
            log.error("error: %s", error)
            status = 1
            if arguments.json:
                print(json.dumps({"query": query, "matches": [], "error": str(error)}), flush=True)
    return status


def _run_live_search(arguments: Namespace) -> int:
    """Validate the arguments, start recording, and only then import torch and open the index."""
    if (top := arguments.top) < 1:
        arguments.exit_with_usage("--top must be 1 or more")
    if arguments.save and arguments.save.suffix[1:].lower() not in FORMATS:
        arguments.exit_with_usage(f"--save requires a file that ends in .{', .'.join(FORMATS)}")
    IndexStore(arguments.index).read_revision()  # raises if the index is missing or invalid
    open_index = partial(_open_index, arguments.index, arguments)
    with closing(Microphone(live_query.MAX_RECORDING_S, arguments.microphone)) as microphone:
        log.info("Listening to %s. Sing or hum; Ctrl-C cancels.", _sanitize_text(microphone.name))
        try:
            matches, samples = live_query.search_live(microphone, open_index, top, _print_level)
        finally:
            print(end="\n" * sys.stderr.isatty(), file=sys.stderr)  # ends the meter's line
    _print_matches("microphone", matches, arguments.json)
    if arguments.save:
        save_audio(arguments.save, Audio(to_channels_first(samples), microphone.sample_rate))
        log.info("Saved the query to %s.", arguments.save)
    return int(not matches)


def _print_level(recording: live_query.QueryRecording) -> None:
    """Print the duration and a level meter: in place on a terminal, else once per second."""
    level_db = max(recording.level_db, -99)
    bar = "#" * min(round(_METER_WIDTH * (1 - level_db / _METER_FLOOR_DB)), _METER_WIDTH)
    line = f"{recording.duration_s:4.1f} s  [{bar:{_METER_WIDTH}}] {level_db:3.0f} dB"
    if sys.stderr.isatty():
        print(f"\r{line}", end="", file=sys.stderr, flush=True)
    elif recording.duration_s % 1 < 0.99 * live_query.BLOCK_S:
        print(line, file=sys.stderr, flush=True)


def _print_matches(query: str, matches: Matches, as_json: bool) -> None:
    if as_json:
        rows = list(map(_serialize_match, matches))
        optional = {"message": matches.message, "unsearched": matches.unsearched}
        result = {"query": query, "matches": rows, "convincing": matches.convincing}
        lines = [json.dumps(result | {key: value for key, value in optional.items() if value})]
    else:
        lines = [f"{query}: {matches.message or ''}".rstrip()]
        lines += [f"{rank:4}. {_format_match(match)}" for rank, match in enumerate(matches, 1)]
    print("\n".join(map(_sanitize_text, lines)), flush=True)


def _serialize_match(match: Match) -> dict[str, object]:
    times = {"start_s": round(match.start_s, 2), "end_s": round(match.end_s, 2)}
    metadata = {"artist": match.artist, "title": match.title, "file_state": match.file_state}
    return {"path": str(match.path), "score": round(match.score, 4), **times, **metadata}


def _format_match(match: Match) -> str:
    span = "-".join("{}:{:02}".format(*divmod(round(s), 60)) for s in (match.start_s, match.end_s))
    tags = " - ".join(filter(None, (match.artist, match.title)))
    name = f"{tags}  ({match.path})" if tags else match.path
    state = "" if match.file_state == "ok" else f"  [{match.file_state} since indexing]"
    return f"{match.score:.3f}  {span:>11}  {name}{state}"


def _sanitize_text(text: str) -> str:
    """Replace control characters, so that tags and file names cannot inject escape sequences."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text)
