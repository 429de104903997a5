"""Dataset loaders: tracks and search queries with their reference annotations."""
