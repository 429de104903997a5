# @package _global_
# Search for the settings with the best `measure`. It needs sepmelody[tune].
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: ${direction:${measure}} # from the metric registry
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0 # so that a rerun proposes the same trials, and reuses their results
