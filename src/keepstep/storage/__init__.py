"""Stores, buffers, and the parallel pipeline that moves bytes between the two."""
