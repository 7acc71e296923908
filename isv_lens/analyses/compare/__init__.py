"""Every way to steer a concept, side by side."""
