"""Running the `keepstep` command in this process."""

import contextlib
import json

from typer.testing import CliRunner

from keepstep.cli.app import app


def keepstep_command(*args, status=0, cwd=None, env=None):
    """`status=None` accepts any exit status. `env` has variables to add to the environment."""
    with contextlib.nullcontext() if cwd is None else contextlib.chdir(cwd):
        done = CliRunner().invoke(app, list(map(str, args)), env=env, catch_exceptions=False)
    assert status in (None, done.exit_code), done.output
    return done


def as_json(*args, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(
        keepstep_command(*args, "--json", status=status).stdout, parse_constant=refuse
    )
