"""Turns long sequences of similar records into columns during a capture."""
