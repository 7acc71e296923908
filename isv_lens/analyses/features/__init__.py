"""Sparse dictionaries: what one model has that another lacks."""
