"""The `suel` command, and the one place where errors become exit statuses."""

import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from suel.constants import VERSION
from suel.errors import SuelError
from suel_tools.commands import consortium, local, operations, studies
from suel_tools.terminal.console import err
lazy from suel.files import translate_write_errors


class _Command(TyperCommand):
    """A command whose help shows no type for flags."""

    def get_params(self, ctx: Any) -> list[Any]:
        """Return the parameters of the command in the context `ctx`, with flag types hidden."""
        return _hide_flag_types(super().get_params(ctx))


class _Group(TyperGroup):
    """The root command, whose help shows no type for flags."""

    def get_params(self, ctx: Any) -> list[Any]:
        """Return the global options in the context `ctx`, with flag types hidden."""
        return _hide_flag_types(super().get_params(ctx))


def _hide_flag_types(parameters: list[Any]) -> list[Any]:
    """Give each flag, including typer's own --help, an empty `metavar` instead of `<bool>`."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    return parameters


app = typer.Typer(
    cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


def _register_commands(panel: str, *commands: Callable[..., None]) -> None:
    """Add each of `commands` to the app under its function's name, in the help section `panel`."""
    for command in commands:
        app.command(cls=_Command, rich_help_panel=panel)(command)


_register_commands("Try it", studies.demo, studies.simulate)
_register_commands("One table", local.fit, local.suggest, local.score, local.evaluate)
_register_commands(
    "A consortium", consortium.init, consortium.roster, consortium.terms, studies.join
)
_register_commands("A consortium", consortium.status, consortium.cancel, consortium.budget)
_register_commands(
    "The coordinator", operations.serve, operations.backup, operations.restore, operations.audit
)


def _show_version(is_requested: bool) -> None:
    """Print the version and exit if --version `is_requested`."""
    if is_requested:
        print(f"suel {VERSION}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Rank and combine predictors without labels, on one table or across sites."""


class _StandardOutput(io.FileIO):
    """Standard output that reports a failed write as an InputError."""

    def write(self, data: Any) -> int:
        """Write the bytes `data`, and return how many were written."""
        try:
            return super().write(data)
        except OSError:
            with translate_write_errors("standard output"):
                raise


def _run_app() -> None:
    """Run the command line with a buffered standard output whose write errors are reported."""
    # Python's unbuffered output drops the rest of a short write, and the last flush hides errors.
    original: Any = sys.stdout
    if original and original == sys.__stdout__:
        raw = _StandardOutput(original.fileno(), "w", closefd=False)
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(raw), original.encoding, original.errors, line_buffering=True
        )
    try:
        app(prog_name="suel")
    finally:
        output, sys.stdout = sys.stdout, original
        with suppress(BrokenPipeError):
            if output is not original:
                output.close()


def main() -> None:
    """Run the `suel` command, and turn any error into a message and an exit status."""
    # gRPC's own log lines would bury the message that names the cause.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Idle BLAS threads spin by default, which starves other parties on the same machine.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")
    # pydantic would look through every installed package for its plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "true")
    try:
        _run_app()
    except Exception as error:
        if os.environ.get("SUEL_TRACEBACK"):
            raise
        if isinstance(error, MemoryError):
            error = SuelError("suel ran out of memory. Save the table as Parquet, or add memory.")
        elif not isinstance(error, SuelError):
            error = SuelError(
                f"suel hit a fault of its own ({type(error).__name__}: {error}). Set "
                "SUEL_TRACEBACK=1 to see where, and please report it."
            )
        err.print(f"Error: {error}", style="red")
        sys.exit(error.exit_code)
