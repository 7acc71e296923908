"""Model diffing: how alike two models' layers are, and what changed in each head between two checkpoints."""
