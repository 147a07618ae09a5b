"""The entry point: commands, and errors as exit statuses."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated, Any

import typer

from ..codecs import residual
from ..errors import BaseMismatchError, CheckpointError, CorruptError, UsageError
from ..version import __version__
from . import checking, converting, listing, runs, show
from .options import DAMAGED_OR_DIFFERENT, FAILURE, USAGE
from .output import print_json, say

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (listing.info, listing.ls, show.show, checking.verify, checking.diff, converting.convert):
    app.command()(command)
for run_command in (runs.log, runs.gc):
    app.command()(run_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"tsckpt {__version__} (residual codec: {residual.implementation_name()})")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Inspect, check and convert checkpoints.

    Exit status: 0 fine, 1 damaged or different, 2 usage, 3 any other failure.
    """


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    say(f"warning: {message}", error=True)


def _status(error: BaseException) -> int:
    if isinstance(error, CorruptError | BaseMismatchError):
        return DAMAGED_OR_DIFFERENT
    return USAGE if isinstance(error, UsageError) else FAILURE


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="tsckpt")
        except (CheckpointError, OSError, MemoryError) as error:
            message = str(error) or "Out of memory. Ask for a smaller part."
            say(f"error: {message}", error=True)
            if "--json" in arguments:
                print_json({"error": message, "tensor": getattr(error, "tensor", None)})
            sys.exit(_status(error))
        except Exception:  # A bug of ours. Python's own status, 1, would claim that the file is damaged.
            sys.excepthook(*sys.exc_info())
            sys.exit(FAILURE)
