"""The ``sepmelody train`` command."""

from argparse import Namespace
from dataclasses import fields
from functools import partial

from sepmelody.cli.options import AddCommand, add_device_option, parse_path
from sepmelody.settings import TrainSettings
lazy from sepmelody.datasets.directory import load_stem_directories
lazy from sepmelody.training.train import train

_UNPAIRED_INPUTS = {
    "voices": "singing or speech without accompaniment",
    "instruments": "solo instruments, as negative examples",
    "instrumentals": "ensembles without vocals",
}


def register_commands(add_command: AddCommand) -> None:
    parser = add_command(
        "train",
        help="train or fine-tune the learned prior on your own stems",
        description="Train on random mixtures of stems, and write OUT/weights.safetensors for "
        "--weights. The same command resumes an interrupted run.",
    )
    add_path = partial(parser.add_argument, type=parse_path)
    add_path("stems", help="a directory per track, with vocals.*, other stems and optional f0.csv")
    for name, contents in _UNPAIRED_INPUTS.items():
        text = f"files or directories of {contents}"
        add_path(f"--{name}", nargs="+", action="extend", default=[], metavar="PATH", help=text)
    add_path("-o", "--out", required=True, help="output directory for checkpoints and weights")
    add_path("--cache", metavar="DIR", help="for preprocessed recordings (default: OUT/prepared)")
    parser.add_argument("--start-from", metavar="FILE", help="weights to fine-tune, or: shipped")
    add_device_option(parser)
    for field in fields(TrainSettings):
        flag, text = "--" + field.name.replace("_", "-"), field.metadata["help"]
        if field.type is bool:
            parser.add_argument(flag, action="store_true", help=text)
        elif field.default is None:  # the help text states the default
            parser.add_argument(flag, type=float, metavar="N", help=text)
        else:
            default, text = field.default, text + " (default: %(default)s)"
            parser.add_argument(flag, type=type(default), default=default, metavar="N", help=text)
    parser.set_defaults(run=run_train)


def run_train(arguments: Namespace) -> int:
    values = vars(arguments)
    settings = TrainSettings(**{field.name: values[field.name] for field in fields(TrainSettings)})
    options = {name: values[name] for name in (*_UNPAIRED_INPUTS, "start_from", "cache", "device")}
    print(train(load_stem_directories(arguments.stems), arguments.out, settings, **options))
    return 0
