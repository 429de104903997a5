"""Reproduce the table of Duda, Nürnberger and Stober (2007).

Each cell is MoA / MRR: without boosting, with boosting, and as published (on other data).
"""

import argparse
import logging
from pathlib import Path

import sepmelody

# Exact MIDI, humanized MIDI, hummed and sung.
PUBLISHED = {
    "mfcc1": [(0.5965, 0.0338), (0.5678, 0.0289), (0.5867, 0.0393), (0.7325, 0.1950)],
    "mfcc2_5": [(0.6096, 0.0735), (0.5677, 0.0252), (0.5361, 0.0376), (0.6325, 0.1307)],
    "power": [(0.6262, 0.0574), (0.5522, 0.0495), (0.6127, 0.0549), (0.6794, 0.1558)],
    "f0": [(0.6098, 0.0494), (0.5678, 0.0289), (0.5113, 0.0362), (0.5586, 0.0585)],
    "formant": [(0.5398, 0.0344), None, (0.5696, 0.0251), (0.6351, 0.0821)],
    "chroma": [(0.6328, 0.1242), (0.6380, 0.0618), (0.6095, 0.0312), (0.5879, 0.1288)],
    "d_power": [(0.6237, 0.0924), (0.6189, 0.0872), None, None],
    "d_chroma": [(0.5490, 0.0320), None, None, None],
    "d_mfcc1": [None, None, (0.5574, 0.0641), (0.6062, 0.1032)],
    "patterns": [(0.5390, 0.0350), None, (0.5970, 0.0588), (0.6925, 0.1454)],
    "power+d_power": [(0.6708, 0.0764), (0.6085, 0.0826), None, None],
    "power+d_power+chroma": [(0.6979, 0.1426), (0.6439, 0.0820), None, None],
    "mfcc1+d_mfcc1": [None, None, (0.5796, 0.0456), (0.7552, 0.2164)],
    "mfcc1+formant": [None, None, None, (0.7447, 0.2457)],
    "mfcc1+d_mfcc1+formant": [None, None, None, (0.7635, 0.2329)],
}
BASE_FEATURES = "power+d_power+chroma"  # used while the other settings are varied
VARIATIONS = ["aggregation=2", "aggregation=8", "alphabet=3", "alphabet=6", "alphabet=24"]
VARIATIONS += ["voice=mixture", "voice=source_filter"]


def build_dataset_overrides(data: Path) -> dict[str, list[str]]:
    charts = ["dataset=phrases", f"dataset.root='{data}/songs'", "dataset.per_song=5"]
    return {
        "exact MIDI": [*charts, "dataset.style=exact"],
        "humanized MIDI": [*charts, "dataset.style=humanized"],
        "hummed": ["dataset=qbsh", f"dataset.root='{data}/mir-qbsh'", "limit=50"],
        "sung": [
            "dataset=listed",
            f"dataset.root='{data}/sung'",
            f"dataset.songs=['{data}/train/karaoke','{data}/songs']",
        ],
    }


def format_scores(moa: float, mrr: float) -> str:
    return f"{moa:.2f} / {mrr:.2f}".replace("0.", ".")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--results", default="results/symbolic")
    arguments = parser.parse_args()
    logging.getLogger("sepmelody").setLevel(logging.ERROR)
    datasets = build_dataset_overrides(arguments.data)

    def run_sweep(*overrides: str) -> str:
        results = f"results='{arguments.results}'"
        rows = sepmelody.benchmark(*overrides, results, config_name="search")
        if (rows["status"] != "done").any():
            raise SystemExit(f"Some queries failed. See: sepmelody report {arguments.results}")
        return format_scores(rows["search_moa"].mean(), rows["search_mrr"].mean())

    def print_row(title: str, settings: list[str], boost_key: str, published=(None,) * 4) -> None:
        cells = []
        for dataset, published_scores in zip(datasets.values(), published, strict=True):
            unboosted = run_sweep(*dataset, *settings, f"{boost_key}=0")
            suffix = f" ({format_scores(*published_scores)})" if published_scores else ""
            cells.append(f"{unboosted}, {run_sweep(*dataset, *settings)}{suffix}")
        print(f"| {title} | {' | '.join(cells)} |", flush=True)

    print(f"| features | {' | '.join(datasets)} |\n{'|---' * (len(datasets) + 1)}|")
    for features, published in PUBLISHED.items():
        settings = ["matcher=symbolic", f"matcher.features={features}"]
        print_row(features, settings, "matcher.boost", published)
    for variation in VARIATIONS:
        settings = ["matcher=symbolic", f"matcher.features={BASE_FEATURES}", f"matcher.{variation}"]
        print_row(f"{BASE_FEATURES}, {variation}", settings, "matcher.boost")
    print_row("**melody matcher**", ["matcher=melody"], "matcher.preference")


if __name__ == "__main__":
    main()
