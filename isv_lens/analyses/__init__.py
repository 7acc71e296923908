"""One folder for each analysis: its config, computation, result and plots."""
