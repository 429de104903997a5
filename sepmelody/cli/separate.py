"""``sepmelody separate``."""

from argparse import Namespace

from sepmelody.cli import options
lazy from sepmelody.api import write_separation
lazy from sepmelody.cli.batch import SongResult, process_songs
lazy from sepmelody.io.midi import has_midi_suffix
lazy from sepmelody.io.stream import AudioStream
lazy from sepmelody.outputs.staging import StagingDirectory
lazy from sepmelody.pipeline import Pipeline
lazy from sepmelody.pipeline.voice_splitting import list_voice_names


def register_commands(add_command: options.AddCommand) -> None:
    parser = add_command(
        "separate",
        help="separate songs into vocals and accompaniment, and extract the melody",
        description="Write vocals.wav, accompaniment.wav, melody.csv and segments.txt for each "
        "song. The two stems have the song's sample rate, channels and length, and sum to it.",
        epilog=options.BATCH_EPILOG,
    )
    options.add_batch_options(parser)
    options.add_format_option(parser)
    parser.add_argument(
        "--plot", action="store_true", help="also plot the spectrogram, melody and segments"
    )
    parser.add_argument(
        "--split-vocals", action="store_true", help="also write lead.wav and backing_vocals.wav"
    )
    options.add_player_option(parser)
    parser.set_defaults(run=run_separate)


def run_separate(arguments: Namespace) -> int:
    def separate_song(
        stream: AudioStream, staging: StagingDirectory, pipeline: Pipeline
    ) -> SongResult:
        output_options = arguments.format, arguments.plot, arguments.player
        groups, annotations = write_separation(stream, staging, pipeline, *output_options)
        return groups, None if annotations.melody.voiced.any() else "no singing found"

    part_count = len(arguments.pitch or ())
    # A MIDI file is only roughly in tune and in time, so it is a part, which splitting refines.
    has_parts = part_count > 1 or any(map(has_midi_suffix, arguments.pitch or ()))
    split_vocals = arguments.split_vocals or has_parts
    stems = ["vocals", "accompaniment", *(list_voice_names(part_count) if split_vocals else ())]
    names = [f"{stem}.{arguments.format}" for stem in stems]
    names += ["melody.csv", "segments.txt"]
    if arguments.plot:
        names.append("picture.png")
    if arguments.player:
        names.append("player.html")
    return process_songs(arguments, separate_song, output_names=names, split_vocals=split_vocals)
