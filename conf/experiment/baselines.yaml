# @package _global_
# The model against the unprocessed mixture, the classic methods and the oracle mask.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      separator: mixture,rpca,repet_sim,source_filter,oracle
