"""Reads the folders that DeepSpeed's `engine.save_checkpoint` writes, without DeepSpeed."""
