"""The built-in cache strategies."""
