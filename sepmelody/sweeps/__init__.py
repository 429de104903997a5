"""Sweeps, tuning and training as Hydra jobs."""
