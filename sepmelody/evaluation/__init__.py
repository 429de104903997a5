"""Scoring estimates against datasets, and the results directory that stores the scores."""
