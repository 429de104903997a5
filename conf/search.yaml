# Score a matcher on queries: python -m sepmelody.run --config-name search. See docs/search.md.
defaults:
  - common
  - _self_
  - dataset: generated_hums
  - matcher: melody
  - cluster: null
  - tuner: null

seed: 0
tracks: null # a list of names or patterns, to run only those queries
limit: null # run only this many queries, evenly spaced in the dataset
measure: null # the metric that a job returns; null is the MRR
