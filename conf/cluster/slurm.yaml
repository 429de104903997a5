# @package _global_
# One array job for each shard of each setting. Add hydra.launcher.partition=... and the like.
defaults:
  - override /hydra/launcher: submitit_slurm

shards: 8

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      shard: range(${shards})
  launcher:
    gres: gpu:1 # null for CPU-only jobs
    cpus_per_task: 4
    mem_gb: 16
    timeout_min: 120
    max_num_timeout: 20 # a job that times out is requeued, and resumes
