"""Parsing of numbers and booleans from text or JSON values. This module must not import JAX.

Most functions take the `value` to parse, and the parameter's `name` for the error message.
"""

import ast
import decimal
import math
import re
from typing import Any

import numpy as np

from mosopi_jax.errors import InputError
from mosopi_jax.validation import check_range

_FACTORS_BY_SUFFIX = {"k": 10**3, "m": 10**6, "b": 10**9}
_BOOLS_BY_TEXT = {"true": True, "yes": True, "on": True, "1": True}
_BOOLS_BY_TEXT |= {"false": False, "no": False, "off": False, "0": False}
_CONSTANTS_BY_NAME: dict[str, Any] = {"true": True, "false": False, "null": None, "none": None}
_CONSTANTS_BY_NAME |= {"inf": math.inf, "infinity": math.inf}


def _parse_decimal(value: Any, name: str) -> decimal.Decimal:
    text = str(value).strip().lower()
    factor = _FACTORS_BY_SUFFIX.get(text[-1:], 1)
    try:
        number = decimal.Decimal(text[:-1] if factor > 1 else text) * factor
        if abs(number) < 10**38:
            return number
    except decimal.DecimalException:
        pass
    hint = " (a comma is ambiguous: write 0.5, 100000 or 100k)" if "," in text else ""
    raise InputError(f"{name} must be a finite number; got {value!r}{hint}")


def parse_float(value: Any, name: str) -> float:
    """Parse a finite number, such as 0.001, 1e-3 or 2.5k."""
    return float(_parse_decimal(value, name))


def parse_int(value: Any, name: str, at_least: int | None = None) -> int:
    """Parse an integer, such as 100000, 100_000, 1e5 or 100k, with the minimum `at_least`."""
    number = _parse_decimal(value, name)
    if number != int(number):
        raise InputError(f"{name} must be an integer; got {value!r}")
    if at_least is not None:
        check_range(int(number), name, at_least=at_least)
    return int(number)


def parse_int_tuple(value: Any, name: str) -> tuple[int, ...]:
    """Parse integers from a sequence, or from text such as 64,64 or 64x64."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(parse_int(item, name) for item in value)
    if re.search(r"\d,0\d\d", str(value)):
        raise InputError(f"{name} must have no thousands separator; got {value!r}")
    items = re.findall(r"[^,x\s()\[\]]+", str(value).lower())
    return tuple(parse_int(item, name) for item in items)


def parse_bool(value: Any, name: str) -> bool:
    """Parse true, yes, on or 1, or false, no, off or 0, in any letter case."""
    try:
        return _BOOLS_BY_TEXT[str(value).strip().lower()]
    except KeyError:
        raise InputError(f"{name} must be true or false; got {value!r}") from None


class _ConstantResolver(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS_BY_NAME.get(node.id.lower(), node.id))


def parse_literal(text: str) -> Any:
    """Parse a JSON or Python literal, with `inf` and unquoted words. Other text is a string."""
    try:
        return ast.literal_eval(_ConstantResolver().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, ValueError, TypeError):
        return text
