"""The entry point: commands, and errors as exit statuses."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from typing import Any

import click

from ..errors import BaseMismatchError, CheckpointError, CorruptError, UsageError
from ..version import __version__
from .options import DAMAGED_OR_DIFFERENT, FAILURE, USAGE
from .output import print_json, say

# Only the module of the command that runs is imported.
_HOMES = {
    "info": "listing",
    "ls": "listing",
    "show": "show",
    "stats": "stats",
    "verify": "checking",
    "diff": "checking",
    "convert": "converting",
    "average": "averaging",
    "estimate": "estimating",
    "log": "runs",
    "gc": "runs",
    "follow": "live",
}
# What a shell reports for SIGINT and SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        home = _HOMES.get(cmd_name)
        return getattr(importlib.import_module(f".{home}", __package__), cmd_name) if home else None

    def invoke(self, ctx: click.Context) -> Any:
        # click would exit with 1 for both, which claims that the file is damaged.
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)
        except BrokenPipeError:
            _drop_unwritable_output()
            sys.exit(_PIPE_CLOSED)


def _drop_unwritable_output() -> None:
    """Python would fail on it again at exit, and change the status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _print_version(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        from ..codecs import residual

        say(f"tsckpt {__version__} (residual codec: {residual.implementation_name()})")
        context.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.option("--version", is_flag=True, expose_value=False, callback=_print_version, help="Print the version.")
def app() -> None:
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
            app(arguments, prog_name="tsckpt", windows_expand_args=False)
        except (CheckpointError, OSError, MemoryError) as error:
            message = str(error) or "Out of memory. Ask for a smaller part."
            with contextlib.suppress(OSError):
                say(f"error: {message}", error=True)
                if "--json" in arguments:
                    print_json({"error": message, "tensor": getattr(error, "tensor", None)})
            _drop_unwritable_output()
            sys.exit(_status(error))
        except Exception:  # A bug of ours. Python's own status, 1, would claim that the file is damaged.
            sys.excepthook(*sys.exc_info())
            sys.exit(FAILURE)
