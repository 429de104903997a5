"""``sepmelody demo``."""

from argparse import Namespace
from dataclasses import replace

from sepmelody.cli.options import AddCommand, add_device_option, parse_path
from sepmelody.settings import ScoreSettings
lazy from sepmelody.api import DEFAULT_MODEL
lazy from sepmelody.datasets.synthetic import example
lazy from sepmelody.io.decode import load
lazy from sepmelody.io.encode import save_audio
lazy from sepmelody.io.stream import AudioStream
lazy from sepmelody.metrics.melody import score_melody
lazy from sepmelody.metrics.separation import compute_sdr
lazy from sepmelody.outputs.directories import claim_directory
lazy from sepmelody.outputs.manifest import FileGroup, Group
lazy from sepmelody.outputs.staging import stage_outputs
lazy from sepmelody.pipeline import Pipeline
lazy from sepmelody.pipeline.accumulators import ChunkWriter
lazy from sepmelody.transcription.api import transcribe_stream


def register_commands(add_command: AddCommand) -> None:
    parser = add_command(
        "demo",
        help="separate and transcribe a synthetic song",
        description="Synthesize a song, separate and transcribe it, and score the estimates.",
    )
    parser.add_argument("-o", "--out", type=parse_path, default="demo", help="default: demo")
    add_device_option(parser)
    parser.set_defaults(run=run_demo)


def run_demo(arguments: Namespace) -> int:
    pipeline = Pipeline.of(DEFAULT_MODEL, arguments.device)
    song = example()
    assert song.vocals is not None and song.melody is not None
    stream = replace(AudioStream.from_audio(song.mixture), title="A generated song")
    with (
        claim_directory(arguments.out / "song.wav", arguments.out) as directory,
        stage_outputs(directory) as staging,
    ):
        save_audio(mixture_path := staging.path / "mixture.wav", song.mixture)
        with ChunkWriter(staging, stream, picture=True) as writer:
            transcription = transcribe_stream(stream, pipeline, ScoreSettings(), writer)
            groups = [FileGroup(Group.MIXTURE, [mixture_path]), *writer.finish_files()]
        groups += transcription.write_files(staging, groups)
        staging.commit(groups, stream.identity, pipeline.provenance)
    mixture_sdr = compute_sdr(song.vocals.numpy(), song.mixture.numpy())
    vocals_sdr = compute_sdr(song.vocals.numpy(), load(directory / "vocals.wav").numpy())
    accuracy = score_melody(song.melody, transcription.melody)["raw_pitch_accuracy"]
    print(f"Separated a synthetic song of {song.mixture.duration:.0f} s on {pipeline.device}.")
    print(f"Vocals SDR: {vocals_sdr:.1f} dB (mixture: {mixture_sdr:.1f} dB).")
    print(f"Raw pitch accuracy: {accuracy:.0%}.")
    print(f"Score: {transcription}.")
    print(f"Output directory: {directory}")
    return 0
