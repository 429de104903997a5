"""Training of the learned prior, on mixtures that are generated from recordings at each step."""
