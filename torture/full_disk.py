"""Save to a small file system that really fills up.

It is a tmpfs in a mount namespace of its own, which needs `unshare` and no privileges.
"""

import errno
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import runs

SIZE = 400_000  # 6.4 MB of state.


def run(folder, count, rng):
    mount = 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"'
    inner = [sys.executable, "-m", "torture.full_disk", folder, str(count), str(rng.random())]
    subprocess.run(
        ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder, *inner], check=True
    )
    return f"{count:,} saves met a full disk; each said so, left no trace, and worked later"


def _inside(folder, count, rng):
    run, ballast = folder / "run", folder / "ballast"
    runs.save(runs.manager_for(run, size=SIZE), 1, 1)
    for version in range(2, count + 2):
        manager = runs.resumed_manager(run, size=SIZE, blocking=rng.random() < 0.5)
        step, before = version // 2, os.listdir(run)
        ballast.write_bytes(bytes(shutil.disk_usage(folder).free - rng.randrange(16 * SIZE)))
        try:
            runs.save(manager, step, version)
            manager.wait()
        except OSError as error:
            code = error.errno
        else:
            code = None
        assert (code, os.listdir(run), runs.resume(run, SIZE)) == (
            errno.ENOSPC,
            before,
            version - 1,
        )
        runs.assert_no_litter(run)
        ballast.unlink()
        runs.save(manager, step, version)
        manager.wait()


if __name__ == "__main__":
    _inside(Path(sys.argv[1]), int(sys.argv[2]), random.Random(sys.argv[3]))
