"""A run over time: its folder, its signals, its place in the data and its random streams."""
