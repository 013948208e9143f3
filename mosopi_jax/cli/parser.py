"""An argument parser that accepts flags in any letter case, with dashes or underscores."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from mosopi_jax.config.equivalents import find_equivalent
from mosopi_jax.errors import InputError, find_name, suggest_name


class CommandParser(argparse.ArgumentParser):
    """The parser of one command. It raises `InputError` where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def list_flags(self) -> list[str]:
        """Return the declared long flags, including those in argument groups."""
        # argparse has no public accessor. `tests/cli/test_parser.py` checks this attribute.
        return [flag for flag in self._option_string_actions if flag.startswith("--")]

    def parse_command_line(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parse `argv`, the arguments after the command's name.

        If the command sets a default for `overrides`, undeclared flags are the algorithm's fields:
        `overrides` maps their paths to their values, or to "true" for a flag without a value.
        """
        declared_flags = self.list_flags()
        declared_argv, overrides, remaining_argv = [], {}, list(argv)
        while remaining_argv:
            argument = remaining_argv.pop(0)
            flag, separator, value = argument.partition("=")
            if not argument.startswith("--"):
                declared_argv.append(argument)
            elif declared_flag := find_name(flag, declared_flags):
                declared_argv.append(declared_flag + separator + value)
            else:
                self._check_override_flag(flag)
                if not separator:
                    has_value = remaining_argv and not remaining_argv[0].startswith("--")
                    value = remaining_argv.pop(0) if has_value else "true"
                overrides[flag.removeprefix("--")] = value
        return self.parse_args(declared_argv, argparse.Namespace(overrides=overrides))

    def _check_override_flag(self, flag: str) -> None:
        """Reject an undeclared flag that cannot be a field. `configure` checks the others."""
        if self.get_default("overrides") is None:
            advice = suggest_name(flag, self.list_flags()) or f"see `{self.prog} --help`"
            raise InputError(f"unknown flag {flag!r}; {advice}")
        if "." not in flag and (equivalent := find_equivalent(flag)):
            raise InputError(f"unknown flag {flag!r}; {equivalent.format_advice()}")
