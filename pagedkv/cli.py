"""The `pagedkv` command: finds the subcommand, and turns its errors into one line."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from pagedkv import __version__
from pagedkv.commands.stop_signals import Stopped
from pagedkv.errors import PagedKVError

__all__ = ["main"]

COMMANDS = [  # modules of pagedkv.commands
    "generate",
    "info",
    "serve",
    "tune",
]

# What a shell reports for a program that the signal has ended.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's, and return its exit status."""
    try:
        arguments = _make_parser().parse_args(argv)
        if (num_ranks := getattr(arguments, "tensor_parallel_size", None) or 1) > 1:
            from pagedkv.engine.ranks.follower import follow_under_torchrun

            follow_under_torchrun(num_ranks)  # only rank 0 may take the port, or write the files
        status = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("\npagedkv: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    except Stopped as stopped:
        print(f"pagedkv: {stopped}", file=sys.stderr)
        return stopped.exit_status
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except _expected_errors() as error:
        print(f"pagedkv: error: {_one_line(error)}", file=sys.stderr)
        return 1
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pagedkv: error: {message} (see {self.prog} --help)\n")


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pagedkv", description="LLM inference over a paged KV cache.")
    parser.add_argument("--version", action="version", version=f"pagedkv {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        command = importlib.import_module(f"pagedkv.commands.{name}")
        subparser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _expected_errors() -> tuple[type[Exception], ...]:
    """Anything else is a bug, and keeps its traceback."""
    errors = (PagedKVError, OSError, MemoryError)
    torch = sys.modules.get("torch")
    return (*errors, torch.OutOfMemoryError) if torch else errors


def _one_line(error: Exception) -> str:
    message = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename is not None:
        message = f"{error.filename}: {error.strerror}"
    return " ".join(line.strip() for line in message.splitlines())
