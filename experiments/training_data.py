"""Collect the instrumental training data that supplements DATA/train.

    python experiments/training_data.py DATA EXTRA

This requires Debian, with ffmpeg, fluidsynth, fluid-soundfont-gm and musescore-general-soundfont.
It writes EXTRA/instrumentals and EXTRA/instruments, and skips the files that exist.
"""

import argparse
import shutil
import subprocess
from pathlib import Path

import numpy as np
import sampled_music
import soundfile

PACKAGES = (
    "fretsonfire-songs-muldjord fretsonfire-songs-sectoid hyperrogue-music nexuiz-music "
    "supertuxkart-data neverball-common drascula-music "
    "singularity-music ufoai-music warzone2100-music wesnoth-1.16-music xmoto-data"
).split()
UNDECODABLE_TRACKS = {"hr-savino-caribbean", "hr-savino-ivory", "hr-savino-ocean"}
# Among the tracks with the highest predicted vocal energy, these appear to have a choir or speech.
VOCAL_TRACKS = {"battle-epic", "heroes_rite", "suspense", "track2"}
EXCERPT_OPTIONS = ["-ss", "8", "-t", "110"]
MIN_FILE_BYTES = 600_000  # smaller files are jingles and sound effects
ENSEMBLES_PER_STYLE = 14


def extract_package(package: str, directory: Path) -> None:
    directory.mkdir(parents=True)
    subprocess.run(["apt-get", "download", package], cwd=directory, check=True)
    subprocess.run(["dpkg", "-x", *directory.glob("*.deb"), directory], check=True)
    for archive in list(directory.rglob("*.pk3")):
        shutil.unpack_archive(archive, archive.parent, "zip")


def run_ffmpeg(*arguments: str | Path) -> None:
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *arguments], check=True)


def write_excerpt(input_paths: list[Path], output_path: Path) -> None:
    """Write an excerpt of the sum of ``input_paths``."""
    if not output_path.exists():
        inputs = [option for path in input_paths for option in (*EXCERPT_OPTIONS, "-i", path)]
        mix = ["-filter_complex", f"amix={len(input_paths)}:normalize=0,volume=0.5"]
        output = ["-ar", "32000", "-sample_fmt", "s16", "-compression_level", "0", output_path]
        run_ffmpeg(*inputs, *mix, *output)


def write_game_music(output_directory: Path) -> None:
    instrumentals = output_directory / "instrumentals"
    for package in PACKAGES:
        if not (directory := output_directory / "packages" / package).exists():
            extract_package(package, directory)
        for path in sorted([*directory.rglob("*.ogg"), *directory.rglob("*.opus")]):
            is_excluded = path.stem in {*UNDECODABLE_TRACKS, *VOCAL_TRACKS, "song"}
            if is_excluded or path.stat().st_size < MIN_FILE_BYTES:
                continue
            if path.stem == "guitar":  # Frets on Fire has two stems, "guitar" and "song"
                name = f"{package} - {path.parent.name}.flac"
                write_excerpt([path, path.with_stem("song")], instrumentals / name)
                write_excerpt([path], output_directory / "instruments" / name)
            else:
                write_excerpt([path], instrumentals / f"{package} - {path.stem}.flac")


def write_rendered_music(data_directory: Path, output_directory: Path) -> None:
    f0_paths = sorted(data_directory.glob("train/karaoke/*/f0.csv"))
    f0_tracks = [np.loadtxt(path, delimiter=",")[:, 1] for path in f0_paths]
    for seed, soundfont in enumerate(sampled_music.SOUNDFONTS):
        rng, sequences = np.random.default_rng(seed), {}
        for family, programs in sampled_music.LEAD_PROGRAMS.items():
            for program, center_midi in programs.items():
                path = output_directory / f"instruments/sampled {family} - {program} {seed}.flac"
                sequences[path] = sampled_music.generate_solo(program, center_midi, f0_tracks, rng)
        for style in sampled_music.STYLES:
            for index in range(ENSEMBLES_PER_STYLE):
                path = output_directory / f"instrumentals/sampled {style} - {index} {seed}.flac"
                sequences[path] = sampled_music.generate_ensemble(style, rng)
        if not all(path.exists() for path in sequences):
            clips = sampled_music.render_sequences(sequences.values(), soundfont)
            for path, samples in zip(sequences, clips, strict=True):
                soundfile.write(path, samples, sampled_music.SAMPLE_RATE)


def write_compressed_copies(output_directory: Path) -> None:
    """Encode every file as Opus, for transfer to another machine."""
    for path in sorted(output_directory.glob("instrument*/*.flac")):
        relative_path = path.relative_to(output_directory).with_suffix(".opus")
        if not (output_path := output_directory / "compressed" / relative_path).exists():
            output_path.parent.mkdir(parents=True, exist_ok=True)
            run_ffmpeg("-i", path, "-b:a", "48k", "-compression_level", "3", output_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--compress", action="store_true", help="also write EXTRA/compressed")
    arguments = parser.parse_args()
    for name in ("instrumentals", "instruments"):
        (arguments.output_directory / name).mkdir(parents=True, exist_ok=True)
    write_game_music(arguments.output_directory)
    write_rendered_music(arguments.data_directory, arguments.output_directory)
    if arguments.compress:
        write_compressed_copies(arguments.output_directory)
