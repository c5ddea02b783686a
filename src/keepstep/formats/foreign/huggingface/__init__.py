"""Reads and writes transformers and PEFT folders, and reads those of `Trainer` and Accelerate."""
