"""The separator protocols, the registry, and the built-in separators."""
