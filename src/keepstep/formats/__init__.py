"""Checkpoint file formats. Each provides a manifest and chunks, and none sees a user's objects."""
