"""The exception for invalid input, and the lookup of names in any spelling."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """An argument, flag or file is invalid. The message names it and the requirement."""


def normalise_name(name: str) -> str:
    """Return `name` in lower case, without dashes, underscores and surrounding whitespace."""
    return name.strip().casefold().replace("-", "").replace("_", "")


def find_name(name: str, choices: Iterable[str]) -> str | None:
    """Return the choice that equals `name` under `normalise_name`, or None."""
    return {normalise_name(choice): choice for choice in choices}.get(normalise_name(name))


def suggest_name(name: str, choices: Iterable[str]) -> str | None:
    """Return "did you mean ...?" with the choice most similar to `name`, or None if none is."""
    choices_by_spelling = {normalise_name(choice): choice for choice in choices}
    matches = difflib.get_close_matches(normalise_name(name), choices_by_spelling, n=1)
    return f"did you mean {choices_by_spelling[matches[0]]!r}?" if matches else None


def resolve_name(category: str, name: str, choices: Iterable[str]) -> str:
    """Return the choice that equals `name`, ignoring letter case, dashes and underscores.

    Args:
        category: What `name` identifies, such as "preset", for the error message.
        name: The name as the user spelled it.
        choices: The canonical names.

    Raises:
        InputError: If no choice matches. It suggests the most similar one, or lists them all.
    """
    if not isinstance(name, str):
        raise InputError(f"{category} must be a string; got {name!r}")
    choices = list(dict.fromkeys(choices))
    if (choice := find_name(name, choices)) is not None:
        return choice
    advice = suggest_name(name, choices) or f"choose from {', '.join(choices)}"
    raise InputError(f"unknown {category} {name!r}; {advice}")
