# @package _global_
# The model as first published, with reference segments as in the paper, and with estimated ones.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      separator: published
      separator.true_segments: true,false
