"""Snapshots: networks that can be loaded without their source code, and can still be trained."""
