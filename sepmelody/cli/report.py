"""``sepmelody report`` and ``sepmelody evaluate``."""

import json
import logging
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

lazy from pandas import DataFrame

from sepmelody.cli.options import AddCommand, parse_path
lazy from sepmelody.evaluation.evaluate import evaluate
lazy from sepmelody.evaluation.results import load_results
lazy from sepmelody.outputs.exports import write_export
lazy from sepmelody.reports.formats import render_csv
lazy from sepmelody.reports.report import check_exports, report

log = logging.getLogger(__name__)
_EVALUATE_OPTIONS = ("results", "name", "keep_stems", "dataset")
_REPORT_OPTIONS = ("baseline", "measures", "against", "intervals")


def register_commands(add_command: AddCommand) -> None:
    parser = add_command(
        "report",
        help="compare the settings of a sweep",
        description="Print a table of a sweep's scores, with paired tests against a baseline, "
        "and export the table or its figure.",
    )
    add = parser.add_argument
    add("results", type=parse_path, help="the results directory of the sweep")
    add("--baseline", metavar="SETTING", help="the setting to test against (default: the first)")
    add("--against", metavar="KEY", help="the swept number on the figure's x axis, such as rank")
    add("--superseded", action="store_true", help="also show stale and replaced results")
    _add_output_options(parser)
    parser.set_defaults(run=run_report)

    parser = add_command(
        "evaluate",
        help="score any tool's stems or melody",
        description="Give two pitch files, or two directories. For each track, ESTIMATE holds "
        "NAME/vocals.* (with accompaniment.* or other stems), NAME/melody.csv or NAME.csv.",
        epilog="The exit status is 1 if a track is missing or cannot be scored.",
    )
    add = parser.add_argument
    add("reference", type=parse_path, metavar="REFERENCE")
    add("estimate", type=parse_path, metavar="ESTIMATE")
    add(
        "--dataset",
        default="folder",
        metavar="NAME",
        help="the layout of REFERENCE, as in sweeps: mir1k, musdb18, adc2004, ... "
        "(default: one directory per track, with vocals.* and other stems)",
    )
    add(
        "--set",
        type=_parse_dataset_option,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of the dataset, such as split=valid",
    )
    add("--results", type=parse_path, metavar="OUT", help="add the scores to a results directory")
    add("--name", help="the tool's name in reports (default: the name of ESTIMATE)")
    add("--keep-stems", action="store_true", help="save the reference stems in OUT, for playback")
    _add_output_options(parser)
    parser.set_defaults(run=run_evaluate, baseline=None, against=None)


def _add_output_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_list = partial(parser.add_argument, action="extend", default=[])
    add_list(
        "--measures",
        nargs="+",
        metavar="NAME",
        help="metrics to show, such as 'vocals_g*', or '*' for all (default: the headline metrics)",
    )
    add_list(
        "--rename",
        nargs=2,
        action="append",
        metavar=("OLD", "NEW"),
        help="display a setting, dataset, key or metric under another name",
    )
    add("--intervals", action="store_true", help="add a table of 95%% intervals and p values")
    add_list(
        "--export",
        nargs="+",
        type=parse_path,
        metavar="FILE",
        help="write the table as .tex, .md or .csv, the figure as .pdf, .svg or .png, "
        "or both with audio players as .html",
    )
    add("--tracks", type=parse_path, metavar="FILE", help="write every track's row as CSV")


def _parse_dataset_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.removeprefix("dataset.").partition("=")
    if not equals or key in ("reference", "estimate", "root", *_EVALUATE_OPTIONS):
        raise ArgumentTypeError(f"{text} is not a dataset option of the form KEY=VALUE")
    with suppress(ValueError):
        return key, json.loads(value.lower())
    return key, value


def run_report(arguments: Namespace) -> int:
    check_exports(arguments.export, arguments.tracks)
    rows = load_results(arguments.results, superseded=arguments.superseded)
    _print_report(rows, arguments.results, arguments)
    return 0


def run_evaluate(arguments: Namespace) -> int:
    check_exports(arguments.export, arguments.tracks)
    options = {key: getattr(arguments, key) for key in _EVALUATE_OPTIONS} | dict(arguments.set)
    rows = evaluate(arguments.reference, arguments.estimate, **options)
    for name in rows.loc[rows["status"] == "missing", "track"]:
        log.error("%s has no estimate.", name)
    if "dataset.root" not in rows:  # the report names the dataset after its root
        rows["dataset.root"] = str(arguments.reference.resolve())
    _print_report(rows, arguments.estimate, arguments)
    return int((rows["status"] != "done").any())


def _print_report(rows: DataFrame, source: Path, arguments: Namespace) -> None:
    for row in rows[rows["status"] == "failed"].itertuples():
        log.error("%s failed on %s: %s", row.setting, row.track, row.error)
    if arguments.tracks:
        write_export(arguments.tracks, render_csv(rows).encode("utf-8", "replace"))
    options = {key: getattr(arguments, key) for key in _REPORT_OPTIONS}
    options |= {"rename": dict(arguments.rename), "exports": arguments.export}
    print(report(rows, title=source.resolve().name, **options), end="")
