"""Running the `keepstep` command in this process."""

import json

from typer.testing import CliRunner

from keepstep.cli.app import app


def keepstep_command(*args, status=0):
    done = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def as_json(*args, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(
        keepstep_command(*args, "--json", status=status).stdout, parse_constant=refuse
    )
