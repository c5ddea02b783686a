"""Running a script in a new Python process."""

import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def command(script, *args):
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]


def run_python(script, *args, status=0):
    done = subprocess.run(command(script, *args), capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == status, done.stderr
    return done


def start_python(script, *args, **options):
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command(script, *args), stdin=pipe, stdout=pipe, text=True, cwd=ROOT, **options
    )
