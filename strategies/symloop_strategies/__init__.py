"""The built-in cache strategies, one to a file."""
