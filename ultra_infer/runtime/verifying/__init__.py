"""Checking a backend's answers against other backends, and repairing it where it is outvoted.

`verifier.py` decides when to check, and is the place to start reading. `examiner.py` handles a disagreement.
"""
