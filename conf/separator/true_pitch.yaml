defaults:
  - source_filter
  - _self_

true_pitch: true
