"""The keys that sign the ledger, and the chains that its entries form."""
