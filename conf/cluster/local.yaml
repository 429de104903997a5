# @package _global_
# One process per GPU of this machine, or else per core.
defaults:
  - override /hydra/launcher: joblib

shards: ${processes:${device}}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      shard: range(${shards})
  launcher:
    n_jobs: ${processes:${device},${shards}}
