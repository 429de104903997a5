# The pipeline of transcribe --lyrics, with a chart's words. It needs the extra `lyrics`.
defaults:
  - source_filter
  - _self_

lyrics: true
