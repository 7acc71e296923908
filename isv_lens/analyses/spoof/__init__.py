"""Spoof scores: how steering a head moves later heads along their own vectors (Sec. 4)."""
