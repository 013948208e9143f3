"""The `mosopi` command. Commands import JAX only when they run, so that `--help` is fast."""

import argparse
import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mosopi_jax.cli import evaluate, listings, outputs, resume, solve, train
from mosopi_jax.cli.parser import CommandParser
from mosopi_jax.errors import InputError, resolve_name
from mosopi_jax.runs.signals import Interrupted


class _Command(NamedTuple):
    description: str
    run: Callable[[argparse.Namespace], None]
    add_arguments: Callable[[argparse.ArgumentParser], None] | None = None


_COMMANDS = {
    "train": _Command("train a preset on an environment", train.run_train, train.add_arguments),
    "resume": _Command("resume or extend a run", resume.run_resume, resume.add_arguments),
    "eval": _Command("evaluate trained policies", evaluate.run_eval, evaluate.add_arguments),
    "plot": _Command("plot learning curves", outputs.run_plot, outputs.add_plot_arguments),
    "render": _Command("render a policy's video", outputs.run_render, outputs.add_render_arguments),
    "export": _Command("export a policy to ONNX", outputs.run_export, outputs.add_export_arguments),
    "solve": _Command("solve a tabular MDP exactly", solve.run_solve, solve.add_arguments),
    "envs": _Command("list the environments", listings.print_environments),
    "presets": _Command("list the algorithm presets", listings.print_presets),
}


def _format_overview() -> str:
    return "\n".join(
        [
            "usage: mosopi COMMAND [--help]\n",
            "Modified Soft Policy Iteration: any softened greedy step, any partial evaluation.\n",
            *(f"  {name:9}{command.description}" for name, command in _COMMANDS.items()),
            "\nTry: mosopi train moppo --env Hopper-v5",
        ]
    )


def _run_command(argv: Sequence[str], start_time: float) -> None:
    if not argv or argv[0].lower() in ("-h", "--help", "help"):
        print(_format_overview())
        return
    name = resolve_name("command", argv[0], _COMMANDS)
    command = _COMMANDS[name]
    # `train` has its own `--help`, which depends on the other flags.
    parser = CommandParser(
        f"mosopi {name}", description=command.description, add_help=name != "train"
    )
    if command.add_arguments:
        command.add_arguments(parser)
    parser.set_defaults(start_time=start_time, parser=parser)
    command.run(parser.parse_command_line(argv[1:]))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command in this process.

    Args:
        argv: The arguments after `mosopi`; by default those in `sys.argv`.

    Returns:
        The exit status: 0 on success, 1 on failure, 2 on invalid input, 128 + N on signal N.
    """
    start_time = time.monotonic()
    try:
        _run_command(sys.argv[1:] if argv is None else argv, start_time)
    except InputError as error:
        print(f"mosopi: {error}", file=sys.stderr)
        return 2
    except Interrupted as interruption:
        print(interruption)
        return 128 + interruption.signal_number
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # redirect stdout, or the flush at exit would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"mosopi: {error}", file=sys.stderr)
        return 1
    return 0


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    # Orbax's reads of a corrupt checkpoint outlive their event loop, after the error was reported.
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def run_cli() -> int:
    """Apply process-wide settings and run `main`. This is the console script's entry point."""
    gc.set_threshold(100_000)  # imports and tracing allocate many objects but little garbage
    sys.unraisablehook = _report_unraisable
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs the errors that it raises
    # XLA logs a spurious error about CPU features whenever it reads its compilation cache.
    # A parent process that imported JAX has set this variable to 1, so only 0 is a user's choice.
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    if "" not in sys.path:
        sys.path.append("")  # resolves my.module:make in the working directory
    return main()
