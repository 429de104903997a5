# @package _global_
# MIR-1K at three vocals-to-accompaniment ratios.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset.ratio_db: -5,0,5
