"""Kill each agent or environment twice within an episode, and print a line for how it ends."""

import importlib
import sys

import torch._dynamo  # noqa: F401  An optimizer would import it in each process.

from tests.support.killed_cases import print_verdicts

if __name__ == "__main__":
    kind, folder, *names = sys.argv[1:]
    print_verdicts(importlib.import_module(f"tests.rl.cases.with_{kind}"), folder, names)
