"""The command line: its arguments, and how results and errors become output and an exit status."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

import keepstep
from keepstep import CorruptError, KeepstepError, MismatchError
from keepstep.cli import convert, copy_rm, diff, ls_verify, show, terminal
from keepstep.cli.terminal import FAILURE, MISUSE, CommandResult, Styled
from keepstep.formats import table as format_table
from keepstep.storage.urls import without_secrets

_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Commands(TyperGroup):
    """The command group. It removes secrets from the URLs that usage errors quote."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.obj = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # The exception's class comes from Click, or from the copy of Click in newer versions of
            # Typer, so it is recognised by its attribute.
            if isinstance(message := vars(error).get("message"), str):
                for argument in ctx.obj:
                    for quoted in (argument, repr(argument)[1:-1]):
                        message = message.replace(quoted, without_secrets(argument))
                vars(error)["message"] = message
            raise


app = typer.Typer(
    cls=_Commands,
    help="Inspect, verify, compare, copy, convert and delete checkpoints of "
    f"{format_table.titles('and')}, and check that a script resumes exactly."
    "\n\nThe exit status is 0 if all is fine, 1 for damage or a difference, "
    "and 2 for a usage error or a path that cannot be read.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


# Typer takes an option's choices from an enum.
Format = Enum("Format", {name: name for name in format_table.writable_names()})  # type: ignore[misc]


class Mode(Enum):
    """Whether the lowest or the highest value of a metric is best."""

    MIN = "min"
    MAX = "max"


CheckpointPath = Annotated[
    str, typer.Argument(help="A checkpoint, or a run folder to use its latest checkpoint.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace an existing checkpoint.")]
To = Annotated[
    Format | None,
    typer.Option(
        "--to",
        "--format",
        case_sensitive=False,
        help="The output format. By default it follows the suffix, or else is keepstep.",
    ),
]
Select = Annotated[str, typer.Option(metavar="PATH", help="Take only this part, such as model.")]
Rename = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="Move a path, after --select. May be repeated."),
]
Cast = Annotated[
    str | None,
    typer.Option(metavar="DTYPE", help="Convert floating-point arrays, but not scalars."),
]


def _version(wanted: bool) -> None:
    if wanted:
        terminal.echo([f"keepstep {keepstep.__version__}"])
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command("check", context_settings={"allow_interspersed_args": False})
def _check(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: python train.py")
    ],
    at: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Save after N steps. By default, after a few."),
    ] = None,
    steps: Annotated[
        int, typer.Option(min=1, metavar="N", help="Compare N steps after the save.")
    ] = 5,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="The time limit for all runs.")
    ] = 1800,
    json: Json = False,
) -> None:
    """Test that a training script resumes exactly, without touching its real checkpoints.

    The exit status is 0 if it is exact or within rounding, 1 if it differs, and 2 if it could not
    be checked.
    """
    from keepstep.cli import check  # The other commands need none of what it imports.

    _finish(lambda: check.run(command, at, steps, timeout), json)


@app.command("ls")
def _ls(
    run: Annotated[str, typer.Argument(help="A run folder, or a folder of runs.")] = ".",
    best: Annotated[
        str | None, typer.Option(metavar="METRIC", help="The metric that ranks the checkpoints.")
    ] = None,
    mode: Annotated[
        Mode | None, typer.Option(help="Whether its lowest or its highest value is best.")
    ] = None,
    json: Json = False,
) -> None:
    """List a run's checkpoints, oldest first, or the runs in a folder.

    --best and --mode default to the run's own Best policy. A single run that has none is ranked by
    its lowest loss, or else by its highest accuracy.
    """
    _finish(lambda: ls_verify.ls(run, best, mode and mode.value), json)


@app.command("log")
def _log(
    run: Annotated[str, typer.Argument(help="A run folder.")] = ".",
    shows_all: Annotated[
        bool, typer.Option("--all", help="Show all attempts, and not only the last 20.")
    ] = False,
    json: Json = False,
) -> None:
    """Show a run's starts and resumes, saves and warnings, and plot its metrics."""
    from keepstep.cli import log  # The other commands need none of what it imports.

    _finish(lambda: log.run(run, shows_all), json)


@app.command("show")
def _show(
    path: CheckpointPath,
    filter: Annotated[
        list[str] | None,
        typer.Option(
            "--filter", "-k", metavar="TEXT", help="Only keys with this text or wildcard."
        ),
    ] = None,
    stats: Annotated[bool, typer.Option("--stats", help="Add range, mean, NaN and Inf.")] = False,
    depth: Annotated[int | None, typer.Option(min=1, help="Collapse deeper levels.")] = None,
    json: Json = False,
) -> None:
    """Print a checkpoint's tree, with shapes, dtypes and sizes."""
    _finish(lambda: show.run(path, filter or [], stats, depth), json)


@app.command("verify")
def _verify(
    path: Annotated[
        str, typer.Argument(help="A checkpoint, or a run folder to verify all its checkpoints.")
    ],
    json: Json = False,
) -> None:
    """Check every byte against its checksum."""
    _finish(lambda: ls_verify.verify(path), json)


@app.command("diff")
def _diff(
    a: CheckpointPath,
    b: CheckpointPath,
    select: Select = "",
    select_a: Annotated[str, typer.Option(metavar="PATH", help="As --select, for A alone.")] = "",
    select_b: Annotated[str, typer.Option(metavar="PATH", help="As --select, for B alone.")] = "",
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Count arrays this close as the same, in any dtype.")
    ] = None,
    json: Json = False,
) -> None:
    """List what was added, removed and changed, and by how much."""
    _finish(lambda: diff.run(a, b, (select_a or select, select_b or select), tolerance), json)


@app.command("copy")
def _copy(
    source: Annotated[
        str, typer.Argument(help="A checkpoint, or a run folder to copy all its checkpoints.")
    ],
    target: Annotated[str, typer.Argument(help="The path of the copy, perhaps in a bucket.")],
    force: Force = False,
    progress: Annotated[
        bool | None, typer.Option(help="Show a progress bar. By default, on a terminal.")
    ] = None,
    json: Json = False,
) -> None:
    """Copy a checkpoint or a live run. Each copy is verified, and appears atomically."""
    _finish(lambda: copy_rm.copy(source, target, force, progress), json)


@app.command("rm")
def _rm(
    path: Annotated[str, typer.Argument(help="A checkpoint, or with --run a run folder.")],
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="Delete this run, as `ls` shows its id.")
    ] = None,
    json: Json = False,
) -> None:
    """Delete a checkpoint, or all those of one run in a folder."""
    _finish(lambda: copy_rm.remove(path, run), json)


@app.command("convert")
def _convert(
    source: CheckpointPath,
    target: Annotated[str, typer.Argument(help="Where to write.")],
    to: To = None,
    select: Select = "",
    rename: Rename = None,
    cast: Cast = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Convert a checkpoint to any writable format."""
    job = convert.Job(target, to and to.value, select, rename or [], cast, force)
    _finish(lambda: convert.run([source], job), json)


@app.command("average")
def _average(
    sources: Annotated[list[str], typer.Argument(help="Two or more checkpoints.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="PATH", help="Where to write.")],
    to: To = None,
    select: Select = "",
    rename: Rename = None,
    cast: Cast = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Average the floating-point arrays. All other values come from the last checkpoint."""
    if len(sources) < 2:
        raise typer.BadParameter("Name at least two checkpoints.")
    job = convert.Job(output, to and to.value, select, rename or [], cast, force)
    _finish(lambda: convert.run(sources, job), json)


def _finish(work: Callable[[], CommandResult], json: bool) -> NoReturn:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", keepstep.KeepstepWarning)
        warnings.showwarning = lambda message, *_, **__: _print_problem(
            "warning", "yellow", str(message)
        )
        try:
            report = work()
        except KeyboardInterrupt:
            raise typer.Exit(_INTERRUPTED) from None
        except Exception as error:
            status = FAILURE if isinstance(error, CorruptError | MismatchError) else MISUSE
            report = CommandResult(
                [], {"error": _explain(error), "type": type(error).__name__}, status
            )
            _print_problem("error", "red", report.data["error"])
    try:
        if json or report.lines:
            terminal.echo([terminal.as_json(report.data)] if json else report.lines)
    # This happens under `head`. Redirect stdout, or Python would report it again at exit.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(_PIPE_CLOSED) from None
    raise typer.Exit(report.status)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, KeepstepError | OSError | ValueError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _print_problem(kind: str, colour: str, message: str) -> None:
    lines = list(map(terminal.paint, message.split("\n")))
    terminal.echo(
        [f"{terminal.paint(Styled(f'{kind}:', colour))} {lines[0]}", *lines[1:]], errors=True
    )


def main() -> None:
    """Run the command."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            with contextlib.suppress(OSError):
                stream.reconfigure(errors="backslashreplace")
    app(prog_name="keepstep")
