"""Local and cloud storage, memory buffers, and the parallel I/O that moves bytes between them."""
