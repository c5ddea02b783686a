"""Trackable proxies for state that has no object of its own, such as the global RNG state."""
