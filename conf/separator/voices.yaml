# The pipeline of separate --split-vocals. It adds the lead, backing and multi-pitch metrics.
defaults:
  - source_filter
  - _self_

voices: true
