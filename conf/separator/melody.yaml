# The pipeline of extract_melody.
defaults:
  - source_filter
  - _self_

melody_only: true
