# @package _global_
# The rank of the accompaniment's NMF, scored with the model's Wiener mask.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      separator: wiener
      separator.rank: 4,24,64
