"""Calls to a compatible endpoint, for the judge and the helper: keys, retries, the cache and the cap."""
