# Score a separator on a dataset. docs/sweeps.md explains each key.
defaults:
  - common
  - _self_
  - dataset: synthetic
  - separator: source_filter
  - cluster: null
  - tuner: null
  - experiment: null

seed: 0
tracks: null # a list of names or patterns, to run only those
limit: null # run only this many tracks, evenly spaced in the dataset
include_trained: false # also score tracks and singers that the weights were trained on
keep_stems: false
timing: false # run one track at a time, so that every cost is measured
measure: null # the metric that a job returns; null is the task's headline metric
