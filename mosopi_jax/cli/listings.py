"""`mosopi envs` and `mosopi presets`."""

import argparse


def _print_table(descriptions: dict[str, str]) -> None:
    name_width = max(map(len, descriptions)) + 2
    for name, description in descriptions.items():
        print(f"{name:{name_width}}{description}")


def print_environments(args: argparse.Namespace) -> None:
    """Print the name and description of each environment."""
    from mosopi_jax.envs import list_environments

    _print_table(list_environments())


def print_presets(args: argparse.Namespace) -> None:
    """Print the name of each preset and the first line of its docstring."""
    from mosopi_jax.presets import PRESETS

    _print_table({name: str(preset.__doc__).splitlines()[0] for name, preset in PRESETS.items()})
