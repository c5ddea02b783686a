"""What a checkpoint says about itself, as plain data: graph, arrays, chunks and paths."""
