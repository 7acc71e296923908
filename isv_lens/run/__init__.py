"""A run: its folder, its cache and its workers."""
