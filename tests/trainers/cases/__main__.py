"""Kill each case of one trainer twice in one epoch, and print a line for how it ends."""

import importlib
import sys

from tests.support import processes
from tests.support.killed_cases import print_verdicts

# What the cases would otherwise import in each process.
PRELOAD = {
    "trainer": (
        *("trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer"),
        *("sentence_transformers", "galore_torch", "torch._dynamo", "deepspeed"),
    ),
    "lightning": ("torch._dynamo", "gcsfs", "omegaconf"),
    "accelerate": ("torch._dynamo", "deepspeed"),
}


def main(trainer, folder, *names):
    cases = importlib.import_module(f"tests.trainers.cases.with_{trainer}")
    processes.prepare_to_fork(*PRELOAD.get(trainer, ()))
    print_verdicts(cases, folder, names)


if __name__ == "__main__":
    main(*sys.argv[1:])
