"""`isv-lens check`: each tuned route beside the plain one, on the user's own machine."""
