# The pipeline of transcribe. It adds the note, beat, tempo and key metrics.
defaults:
  - source_filter
  - _self_

notes: true
