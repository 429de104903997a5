"""Signal processing: the STFT, resampling, filterbanks, pitch and hidden Markov models."""
