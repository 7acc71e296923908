"""The search for ITI's and ITI-RRF's k and alpha (Table 1, App. D.1)."""
