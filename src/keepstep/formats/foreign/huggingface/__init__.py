"""The folders of transformers, PEFT, `Trainer` and Accelerate."""
