"""symloop beside other frameworks: `make bench`."""
