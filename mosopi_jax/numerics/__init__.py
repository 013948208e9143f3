"""Numerical routines on arrays and pytrees, and the tracing of programs."""

from jaxtyping import Scalar

Number = float | Scalar
"""A hyperparameter: a float as it is written, and an array once it is traced."""
