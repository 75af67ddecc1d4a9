"""The `moeplace` command. Each subcommand is a module with `configure` and `run`."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from moeplace import __version__
from moeplace.cli import balance, chat, demo, generate, inspect, plan, record, run, serve, simulate

COMMANDS = {
    "demo": demo,
    "simulate": simulate,
    "inspect": inspect,
    "plan": plan,
    "generate": generate,
    "record": record,
    "run": run,
    "serve": serve,
    "chat": chat,
    "balance": balance,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.splitlines())}\n")


def build_parser() -> _Parser:
    parser = _Parser(
        prog="moeplace",
        description="Decides which experts of a Mixture-of-Experts model sit in fast memory.",
    )
    parser.add_argument("--version", action="version", version=f"moeplace {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        # These commands print an engine's output or a conversation, so they have no --json.
        if module not in (run, serve, chat):
            command.add_argument("--json", action="store_true", help="print JSON, for programs")
        module.configure(command)
    return parser


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"moeplace: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. A usage error prints one line on stderr, and exits with status 2."""
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path that is not UTF-8 is printed as the bytes that it was given as.
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = _show_warning
            COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Redirect stdout, or Python would raise again
        # when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    except MemoryError as error:
        parser.error(f"there is not enough memory{f': {error}' if str(error) else ''}")
    except KeyboardInterrupt:
        return 130
    return 0
