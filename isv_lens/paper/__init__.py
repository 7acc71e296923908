"""Reproducing the paper: its experiments, and its published numbers."""
