"""The speed benchmark, which times each job and its peer. Run ``python -m benchmarks``."""
