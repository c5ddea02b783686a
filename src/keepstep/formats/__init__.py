"""File formats. Each gives a manifest and its chunks, and none meets a user's object."""
