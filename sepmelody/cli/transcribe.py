"""The ``transcribe`` and ``engrave`` commands."""

import logging
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from typing import Any

from sepmelody.cli import options
from sepmelody.errors import SepmelodyError
from sepmelody.settings import CLEFS, METRES, NOTE_VALUES, PAPERS_MM, BackingSettings, ScoreSettings
lazy from sepmelody.cli.batch import process_songs
lazy from sepmelody.io.stream import AudioStream
lazy from sepmelody.outputs.manifest import FileGroup
lazy from sepmelody.outputs.staging import StagingDirectory
lazy from sepmelody.pipeline import Pipeline
lazy from sepmelody.pipeline.accumulators import ChunkConsumer, ChunkWriter
lazy from sepmelody.runtime.device import resolve_device
lazy from sepmelody.transcription.api import transcribe_stream
lazy from sepmelody.transcription.backing import open_backing_file
lazy from sepmelody.transcription.corrections.directory import engrave
lazy from sepmelody.transcription.corrections.tables import EDITABLE_FILES
lazy from sepmelody.transcription.lyrics.aligner import create_aligner

log = logging.getLogger(__name__)
_FILE_OPTIONS = ("bends", "paper", "backing", "speed", "guide")


def register_commands(add_command: options.AddCommand) -> None:
    parser = add_command(
        "transcribe",
        help="transcribe the vocal melody to notes, MIDI and a score",
        description="Write a lead sheet (score.musicxml and score.svg), melody.mid, notes.csv and "
        "chords.lab for each song or solo voice. `sepmelody engrave` applies your corrections.",
        epilog="To keep the backing vocals in the backing track and in the player's accompaniment, "
        f"add --separator lead. {options.BATCH_EPILOG}",
    )
    options.add_batch_options(parser)
    _add_score_options(parser, "omitted values are estimated from the audio")
    options.add_lyrics_options(parser)
    parser.add_argument("--stems", action="store_true", help="also write the files of `separate`")
    options.add_player_option(parser)
    options.add_format_option(parser)
    parser.set_defaults(run=run_transcribe)

    parser = add_command(
        "engrave",
        help="regenerate a score after corrections, without the audio",
        description="Regenerate a song's score and MIDI file from its current notes.csv, "
        "chords.lab and words.csv. Those files are not modified.",
    )
    help_text = "a song directory written by `transcribe`, or its notes.csv"
    parser.add_argument("paths", nargs="+", type=options.parse_path, metavar="DIR", help=help_text)
    _add_score_options(parser, "omitted options keep their previous values")
    parser.set_defaults(run=run_engrave)


def run_transcribe(arguments: Namespace) -> int:
    settings = ScoreSettings(**_get_score_options(arguments))
    speed, guide, bends = arguments.speed, arguments.guide, bool(arguments.bends)
    backing = BackingSettings(transpose=settings.transpose, speed=speed, guide=guide)
    has_backing = arguments.backing or speed != 1 or guide
    device, model = resolve_device(arguments.device), arguments.lyrics_model
    make_aligner = partial(create_aligner, arguments.lyrics, device, model, arguments.language)
    make_aligner()  # validates the lyrics and the model before any song is opened

    def process_song(
        stream: AudioStream, staging: StagingDirectory, pipeline: Pipeline
    ) -> tuple[list[FileGroup], str]:
        consumers: list[ChunkConsumer] = []
        groups, writer = [], None
        with ExitStack() as stack:
            if arguments.stems or arguments.player or has_backing:  # engrave remixes these stems
                writer = ChunkWriter(staging, stream, arguments.format, player=arguments.player)
                consumers.append(stack.enter_context(writer))
            if has_backing:
                file = open_backing_file(staging, stream, stream.tags, backing, arguments.format)
                renderer, group = stack.enter_context(file)
                consumers.append(renderer)
                groups.append(group)
            aligner = make_aligner()
            result = transcribe_stream(stream, pipeline, settings, *consumers, aligner=aligner)
            groups += writer.finish_files() if writer else []
        groups += result.write_files(staging, groups, bends=bends, paper=arguments.paper)
        return groups, str(result) if result.notes else "no singing found; the score has no notes"

    return process_songs(arguments, process_song, arguments.lyrics, reuse_stems=True)


def run_engrave(arguments: Namespace) -> int:
    score_options = _get_score_options(arguments)
    exit_status = 0
    ScoreSettings(**score_options)  # an invalid option is reported once, not per directory
    file_options = {name: getattr(arguments, name) for name in _FILE_OPTIONS}
    for path in arguments.paths:
        directory = path.parent if path.name in EDITABLE_FILES else path
        try:
            result = engrave(directory, **file_options, **score_options)
            print(f"{directory} ({result})", flush=True)
        except SepmelodyError as error:
            prefix = "" if str(directory) in str(error) else f"{directory}: "
            log.error("error: %s%s", prefix, error)
            exit_status = 1
    return exit_status


def _add_score_options(parser: ArgumentParser, default_note: str) -> None:
    """Add the score options, which default to None, and the backing track options."""
    add = parser.add_argument_group(f"score ({default_note})").add_argument
    add("--tempo", type=float, metavar="BPM", help="note times in seconds do not change")
    add("--metre", "--meter", choices=METRES, metavar="N/N", help=", ".join(METRES))
    downbeat_help = "start of the first full bar in the recording, such as 2.4 or 0:02.4"
    add("--first-downbeat", type=_parse_time, metavar="TIME", help=downbeat_help)
    add("--key", help="of the recording, such as Eb or 'F# minor'")
    add("--clef", type=str.lower, choices=CLEFS, help="tenor is the treble clef an octave down")
    finest_help = "omit notes from the score that need a shorter value (default: omit none)"
    add("--finest", type=int, choices=NOTE_VALUES, help=finest_help)
    add("--transpose", type=int, metavar="SEMITONES", help="applies to the score and the MIDI file")
    add("--title", help="default: the title tag, or the song's name")
    add("--artist", help="default: the artist tag")
    add("--chord-symbols", action=BooleanOptionalAction, help="print chord symbols (default: yes)")
    add("--paper", type=str.lower, choices=PAPERS_MM, help="also write pages as PDF and HTML")
    add("--bends", action=BooleanOptionalAction, help="add pitch bends to the MIDI file")

    add = parser.add_argument_group("backing track (--speed and --guide imply it)").add_argument
    add("--backing", action="store_true", help="also write the accompaniment in the score's key")
    add("--speed", type=float, default=BackingSettings.speed, help="0.5 to 1.5, preserving pitch")
    add("--guide", action="store_true", help="mix in the vocals at -12 dB")


def _get_score_options(arguments: Namespace) -> dict[str, Any]:
    """Return the fields of ``ScoreSettings`` that were set on the command line."""
    values = {field.name: getattr(arguments, field.name) for field in fields(ScoreSettings)}
    return {name: value for name, value in values.items() if value is not None}


def _parse_time(text: str) -> float:
    minutes, _, seconds = text.removesuffix("s").replace(",", ".").rpartition(":")
    try:
        return 60 * int(minutes or 0) + float(seconds)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a time such as 2.4 or 1:02.4") from None
