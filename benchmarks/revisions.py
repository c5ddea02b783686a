"""Run the benchmarks of two git revisions in turns, and print their figures side by side.

Peers are left out where a part allows that. Rows that do not involve keepstep show the noise.
"""

import argparse
import compileall
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.tables import table

ROOT = Path(__file__).parents[1]


def check_out(revision, folder):
    archive = subprocess.run(
        ["git", "archive", revision], cwd=ROOT, check=True, capture_output=True
    )
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    # As pip does, so that no figure includes the time to compile what is imported.
    compileall.compile_dir(folder / "src", quiet=1)
    return folder


def figures(printed):
    """Each number of some Markdown tables, with its table's position, its row and its column."""
    for position, text in enumerate(re.findall(r"(?:^\|.*\n)+", printed, re.MULTILINE)):
        header, _, *rows = ([cell.strip() for cell in row.split("|")] for row in text.splitlines())
        for row in rows:
            for column, cell in zip(header[2:], row[2:], strict=True):
                if re.fullmatch(r"[0-9][0-9,.]*", cell):
                    yield (position, row[1], column), float(cell.replace(",", ""))


def run_part(tree, part, more):
    command = [sys.executable, "-m", "benchmarks", "--peers", "--parts", part, *more]
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    done = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return figures(done.stdout)


def main():
    parser = argparse.ArgumentParser(prog="benchmarks.revisions", description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", default="HEAD")
    parser.add_argument("--parts", nargs="+", default=["large", "many", "incremental"])
    parser.add_argument("--turns", type=int, default=2, help="how often each revision runs a part")
    args, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as folder:
        trees = [check_out(getattr(args, n), Path(folder, n).absolute()) for n in ("old", "new")]
        for part in args.parts:
            found = defaultdict(lambda: defaultdict(list))
            for turn in range(args.turns):
                for tree in reversed(trees) if turn % 2 else trees:
                    for key, value in run_part(tree, part, more):
                        found[key][tree].append(value)
            rows = []
            for (_, row, column), by_tree in found.items():
                old, new = (median(by_tree[tree]) if by_tree[tree] else None for tree in trees)
                rows.append(
                    [f"{row}: {column}", old, new, f"{new / old:.2f}x" if old and new else None]
                )
            print(table([part, args.old, args.new, "ratio"], rows), flush=True)


if __name__ == "__main__":
    main()
