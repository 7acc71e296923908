"""`data make`: from the description of a behaviour to a concept."""
