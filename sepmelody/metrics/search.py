"""Retrieval metrics of one query. Their means over queries are MoA, MRR and top-N accuracy."""

import numpy as np

from sepmelody.types import Array


def score_ranking(target_score: float, distractor_scores: Array) -> dict[str, float]:
    """Score the target's rank, counted from 1. Tied songs get the mean of their ranks."""
    distractor_count = len(distractor_scores)
    tie_count = np.sum(distractor_scores == target_score)
    rank = float(1 + np.sum(distractor_scores > target_score) + tie_count / 2)
    return {
        "moa": (distractor_count + 1 - rank) / distractor_count if distractor_count else np.nan,
        "mrr": 1 / rank,
        **{f"top_{n}": float(rank <= n) for n in (1, 3, 10)},
    }
