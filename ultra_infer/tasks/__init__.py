"""The Task contract, and the built-in tasks."""
