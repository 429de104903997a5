# @package _global_
# The number of EM iterations, scored with the model's Wiener mask.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      separator: wiener
      separator.iterations: 0,2,30
