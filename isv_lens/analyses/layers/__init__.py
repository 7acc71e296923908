"""The search for one residual-stream direction, over layers and positions."""
