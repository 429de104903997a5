"""Pitch priors, learned and unlearned, and the networks for mask fusion and refinement."""
