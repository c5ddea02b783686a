"""Helpers that the tests and the torture runs share."""
