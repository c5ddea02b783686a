"""TRL's DPO, with a reference model that follows the policy."""

import copy
import sys

import transformers
from datasets import Dataset
from digest import print_digest
from trl import DPOConfig, DPOTrainer

from keepstep.integrations.transformers import KeepstepMixin


class Trainer(KeepstepMixin, DPOTrainer):
    pass


transformers.set_seed(0)
vocab = {token: i for i, token in enumerate(["<|endoftext|>", *"abcdefgh"])}
tokenizer = transformers.GPT2Tokenizer(vocab=vocab, merges=[], pad_token="<|endoftext|>")
config = transformers.GPT2Config(
    vocab_size=len(vocab), n_positions=16, n_embd=8, n_layer=1, n_head=2, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
ref_model = copy.deepcopy(model)
preferences = Dataset.from_list(
    [{"prompt": a + b, "chosen": b + a, "rejected": "hh"} for a in "abcd" for b in "defg"]
)

training_args = DPOConfig(
    sys.argv[1],
    max_steps=22,
    per_device_train_batch_size=2,
    learning_rate=0.01,
    sync_ref_model=True,
    ref_model_sync_steps=2,
    save_steps=5,
    gradient_checkpointing=False,
    bf16=False,
    report_to="none",
    use_cpu=True,
)
trainer = Trainer(
    model, ref_model, args=training_args, train_dataset=preferences, processing_class=tokenizer
)
trainer.train(resume_from_checkpoint=True)
print_digest(model, ref_model)
