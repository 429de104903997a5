# @package _global_
# The number of vocal-tract filters, scored with the model's Wiener mask.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      separator: wiener
      separator.filters: 4,20,40
