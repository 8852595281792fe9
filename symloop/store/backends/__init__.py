"""The databases. Each gives the rest of the store the same `Transaction`, which backend.py defines."""
