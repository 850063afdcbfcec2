"""Generating text: prompts, sessions and sampling around a decoder."""
