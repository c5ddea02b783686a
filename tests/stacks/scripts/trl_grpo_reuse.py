"""TRL's GRPO with `num_iterations=2`, which trains twice on each batch of completions."""

import sys

import transformers
from datasets import Dataset
from digest import print_digest
from trl import GRPOConfig, GRPOTrainer

from keepstep.integrations.transformers import KeepstepMixin


class Trainer(KeepstepMixin, GRPOTrainer):
    pass


def reward_early_letters(completions, **kwargs):
    return [-float(sum(ord(letter) - ord("a") for letter in text)) for text in completions]


transformers.set_seed(0)
vocab = {token: i for i, token in enumerate(["<|endoftext|>", *"abcdefgh"])}
tokenizer = transformers.GPT2Tokenizer(vocab=vocab, merges=[], pad_token="<|endoftext|>")
config = transformers.GPT2Config(
    vocab_size=len(vocab), n_positions=16, n_embd=8, n_layer=1, n_head=2, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
prompts = Dataset.from_dict({"prompt": [a + b for a in "abcd" for b in "efgh"]})

training_args = GRPOConfig(
    sys.argv[1],
    max_steps=22,
    per_device_train_batch_size=4,
    num_generations=4,
    num_iterations=2,
    max_completion_length=2,
    learning_rate=0.01,
    save_steps=5,
    gradient_checkpointing=False,
    bf16=False,
    report_to="none",
    use_cpu=True,
)
trainer = Trainer(
    model, reward_early_letters, training_args, train_dataset=prompts, processing_class=tokenizer
)
trainer.train(resume_from_checkpoint=True)
print_digest(model)
