"""Running one graph on several backends. `planning.py` decides which node goes where, and `pieces.py` loads that."""
