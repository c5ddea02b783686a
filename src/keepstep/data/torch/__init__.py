"""Resuming PyTorch's data loaders, and the loaders that other libraries build on them."""
