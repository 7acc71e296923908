"""Steering vectors, and how well they detect a concept."""
