"""sentence-transformers with SoftmaxLoss, whose classifier is trained and is not in the model."""

import os
import sys

import transformers
from datasets import Dataset
from digest import print_digest
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

from keepstep.integrations.transformers import KeepstepMixin

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps"]


class Trainer(KeepstepMixin, SentenceTransformerTrainer):
    pass


if not os.path.exists("tiny-bert/model.safetensors"):
    transformers.set_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)})
    tokenizer.save_pretrained("tiny-bert")
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    transformers.BertModel(config).save_pretrained("tiny-bert")

transformers.set_seed(0)
model = SentenceTransformer("tiny-bert", device="cpu")
pairs = [(a, b) for a in WORDS[:4] for b in WORDS]
train_dataset = Dataset.from_dict(
    {
        "premise": [f"{a} {b}" for a, b in pairs],
        "hypothesis": [b for _, b in pairs],
        "label": [len(a + b) % 3 for a, b in pairs],
    }
)
train_loss = SoftmaxLoss(model, 8, num_labels=3)

args = SentenceTransformerTrainingArguments(
    sys.argv[1],
    max_steps=22,
    per_device_train_batch_size=4,
    learning_rate=0.01,
    save_steps=5,
    report_to="none",
    use_cpu=True,
)
trainer = Trainer(model=model, args=args, train_dataset=train_dataset, loss=train_loss)
trainer.tracked["loss"] = train_loss  # tracked: train_loss
trainer.train(resume_from_checkpoint=True)
print_digest(model, train_loss.classifier)
