"""Kill each case of one trainer twice in one epoch, and print a line for how it ends."""

import importlib
import sys

from tests.support.killed_cases import print_verdicts

# What the cases would otherwise import in each process.
PRELOAD = {
    "trainer": (
        *("trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer"),
        *("sentence_transformers", "galore_torch", "torch._dynamo"),
    ),
    "lightning": ("torch._dynamo",),
    "accelerate": ("torch._dynamo",),
}


def main(trainer, folder, *names):
    cases = importlib.import_module(f"tests.trainers.cases.with_{trainer}")
    for module in PRELOAD.get(trainer, ()):
        importlib.import_module(module)
    print_verdicts(cases, folder, names)


if __name__ == "__main__":
    main(*sys.argv[1:])
