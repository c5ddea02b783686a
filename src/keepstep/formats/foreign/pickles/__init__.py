"""Reads pickles safely, without importing or calling anything that they refer to."""
