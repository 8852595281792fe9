"""The providers' side of the wire: their protocols, caches and bills, with no key and no network."""
