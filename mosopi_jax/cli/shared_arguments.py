"""Arguments that several commands take."""

import argparse
from collections.abc import Sequence
from typing import Any

from mosopi_jax.config.parsing import parse_literal


class _StoreEnvArg(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        name, separator, text = str(values).partition("=")
        if not (name.strip() and separator):
            parser.error(f"--env-arg takes NAME=VALUE; got {values!r}")
        namespace.env_args = (namespace.env_args or {}) | {name.strip(): parse_literal(text)}


def add_directory_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="run directory")


def add_best_argument(parser: argparse.ArgumentParser) -> None:
    description = "use the best policy evaluated during training, not the latest"
    parser.add_argument("--best", action="store_true", help=description)


def add_env_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env", metavar="ENV", help="environment (default: the one of training)")
    add_env_arg_argument(parser)


def add_env_arg_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-arg",
        action=_StoreEnvArg,
        dest="env_args",
        metavar="NAME=VALUE",
        help="keyword argument of the environment, such as ctrl_cost_weight=0.1; repeatable",
    )


def add_trust_argument(parser: argparse.ArgumentParser) -> None:
    description = "import custom code that a run directory names, even if it is not yet trusted"
    parser.add_argument("--trust-code", action="store_true", help=description)


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `train` and `resume` share."""
    parser.add_argument(
        "--tensorboard",
        action="store_true",
        default=None,
        help="also write TensorBoard logs, for `tensorboard --logdir DIR`",
    )
    add_trust_argument(parser)
    hardware = parser.add_argument_group("hardware")
    hardware.add_argument(
        "--memory-gb",
        metavar="X",
        help="memory budget per device, in GB (default: most of the free memory)",
    )
    hardware.add_argument(
        "--distributed",
        nargs="?",
        const="",
        metavar="HOST:PORT,COUNT,INDEX",
        help="multi-process training: the coordinator's address, the process count and this"
        " process's index; SLURM, MPI and TPU pods need no value",
    )
