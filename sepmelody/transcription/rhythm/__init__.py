"""Beat and downbeat tracking, metre estimation and rhythm quantization."""
