"""Query by humming: the song index and its matchers."""
