"""``sepmelody analyze``."""

from argparse import Namespace

from sepmelody.cli import options
from sepmelody.errors import SettingsError
from sepmelody.separation.registry import DEFAULT_SEPARATOR
lazy from sepmelody.display.plots import create_figure, render_png
lazy from sepmelody.outputs.exports import check_export_path, write_export
lazy from sepmelody.transcription.corpus import analyze_corpus


def register_commands(add_command: options.AddCommand) -> None:
    parser = add_command(
        "analyze",
        help="tabulate range, tuning, intonation and vibrato for many recordings",
        description="Write TABLE.csv with one row per recording, TABLE_notes.csv with one row per "
        "note, and the plots TABLE_pitch.png and TABLE_vibrato.png. An interrupted run resumes.",
        epilog=options.BATCH_EPILOG,
    )
    parser.add_argument(
        "inputs",
        nargs="+",
        type=options.parse_path,
        metavar="PATH",
        help="audio or video files, or directories to search recursively",
    )
    parser.add_argument("-o", "--out", type=options.parse_path, required=True, metavar="TABLE.csv")
    parser.add_argument(
        "--results",
        type=options.parse_path,
        metavar="DIR",
        help="an output directory of `sepmelody transcribe`, whose current results are reused",
    )
    options.add_device_option(parser)
    options.add_separator_option(parser)
    parser.set_defaults(run=run_analyze)


def run_analyze(arguments: Namespace) -> int:
    table_path = arguments.out
    if table_path.suffix.lower() != ".csv":
        raise SettingsError(f"-o is {table_path}. Use a file name that ends in .csv.")
    notes_path, pitch_path, vibrato_path = (
        table_path.with_name(f"{table_path.stem}_{suffix}")
        for suffix in ("notes.csv", "pitch.png", "vibrato.png")
    )
    for path in (table_path, notes_path, pitch_path, vibrato_path):
        check_export_path(path)
    corpus = analyze_corpus(
        arguments.inputs,
        model=arguments.separator or DEFAULT_SEPARATOR,
        device=arguments.device,
        cache_directory=table_path.with_name(f".{table_path.stem}.cache"),
        results_directory=arguments.results,
    )
    for path, table in {table_path: corpus.recordings, notes_path: corpus.notes}.items():
        # Spreadsheets need the byte order mark to detect UTF-8.
        write_export(path, table.round(3).to_csv(index=False).encode("utf-8-sig", "replace"))
    for path, plot in (
        (pitch_path, corpus.plot_pitch_histograms),
        (vibrato_path, corpus.plot_vibrato),
    ):
        figure = create_figure(11, 6)
        plot(figure.subplots())
        write_export(path, render_png(figure))
    failed_count = int(corpus.recordings["error"].notna().sum())
    print(f"{table_path}: {len(corpus.recordings) - failed_count} analyzed, {failed_count} failed.")
    return int(failed_count > 0)
