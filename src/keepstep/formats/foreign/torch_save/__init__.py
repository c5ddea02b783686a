"""Reads and writes `torch.save` files without importing PyTorch."""
