"""Kill each agent or environment twice within an episode, and print a line for how it ends."""

import importlib
import sys

from tests.support import processes
from tests.support.killed_cases import print_verdicts

if __name__ == "__main__":
    kind, folder, *names = sys.argv[1:]
    cases = importlib.import_module(f"tests.rl.cases.with_{kind}")
    processes.prepare_to_fork(*processes.TORCH)
    print_verdicts(cases, folder, names)
