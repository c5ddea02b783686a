"""PyTorch: traced with `torch.export`, stored as JSON, and run by a small interpreter."""
