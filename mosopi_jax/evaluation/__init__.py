"""Partial evaluations, and the return estimators that they use."""

from mosopi_jax.evaluation.base import Evaluation
from mosopi_jax.evaluation.bellman import Bellman, Targets
from mosopi_jax.evaluation.estimators import (
    Estimator,
    ImportanceSampling,
    MonteCarlo,
    NStep,
    OneStep,
    Retrace,
    TDLambda,
)
from mosopi_jax.evaluation.lstd import LSTD
from mosopi_jax.evaluation.regression import Regression

__all__ = [
    "LSTD",
    "Bellman",
    "Estimator",
    "Evaluation",
    "ImportanceSampling",
    "MonteCarlo",
    "NStep",
    "OneStep",
    "Regression",
    "Retrace",
    "TDLambda",
    "Targets",
]
