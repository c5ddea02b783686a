"""Listing run folders. A folder is scanned once, and the rest is computed from that listing."""
