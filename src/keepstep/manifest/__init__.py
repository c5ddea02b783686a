"""The contents of a checkpoint's manifest as plain data: graph, arrays, chunks and paths."""
