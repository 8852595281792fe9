"""The protocols, and the paths at which they are served."""
