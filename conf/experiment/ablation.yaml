# @package _global_
# The contribution of each component of the model.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      separator: classic,pitch_prior,gmm,wiener,network,source_filter,true_pitch,oracle
