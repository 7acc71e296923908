"""`behaviours`: how two models' answers differ, in words."""
