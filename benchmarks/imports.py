"""How long it takes to import keepstep, beside NumPy."""

import os
import subprocess
import sys
from statistics import median

from benchmarks.tables import table

STATEMENTS = ("import numpy", "import keepstep", "from keepstep import Checkpoint")
_TIMED = "import time; began = time.perf_counter(); {}; print(time.perf_counter() - began)"


def imports(_, folder, rounds):
    environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
    times = {statement: [] for statement in STATEMENTS}
    for _ in range(5 * rounds + 1):  # The first round compiles the bytecode.
        for statement, found in times.items():
            command = [sys.executable, "-c", _TIMED.format(statement)]
            found.append(float(subprocess.check_output(command, env=environment)))
    print(table(["imports", "seconds"], [[s, median(found[1:])] for s, found in times.items()]))
