"""Turning speech into text."""
