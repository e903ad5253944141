"""The `refl1d-ml` command.

Each subcommand's module has `add_parser(commands)`, which sets `run`, a function from the parsed arguments to an exit
status. Those modules import the library inside `run`, so that `--help` answers at once.
"""

import argparse
import atexit
import io
import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module

from refl1d_ml.errors import InputError
from refl1d_ml.storage import flush_open_files

SUBCOMMANDS: list[str] = ["fit", "compare", "train", "models", "reduce", "batch", "proximity", "vae", "xrd"]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="refl1d-ml", description="Fast reflectometry fits, and their networks.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="subcommand")
    for name in SUBCOMMANDS:
        import_module(f"refl1d_ml.cli.{name}").add_parser(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As for stderr: a console's encoding may lack σ or Å.
    arguments = build_parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("refl1d_ml").setLevel(logging.INFO)
    try:
        with ExitStack() as stack:
            if arguments.subcommand not in ("models", "reduce", "xrd"):  # the others evaluate reflectivity models
                stack.enter_context(import_module("refl1d_ml.numerics.compilation_message").report_compilation())
                atexit.register(flush_open_files)
            return arguments.run(arguments)
    except (InputError, OSError) as error:
        print(f"refl1d-ml: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("refl1d-ml: interrupted", file=sys.stderr)
        return 130
