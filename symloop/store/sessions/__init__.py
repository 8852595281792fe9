"""Sessions: writing to one under a lease (log.py), and finding and deleting them (catalog.py)."""
