"""The ledger: holds, limits and balances, each change to which is a signed entry."""
