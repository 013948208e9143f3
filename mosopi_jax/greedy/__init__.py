"""Softened greedy steps."""

from mosopi_jax.greedy.base import Ascent, Greedy
from mosopi_jax.greedy.clip import Clip
from mosopi_jax.greedy.distillation import Distillation
from mosopi_jax.greedy.entropy import Entropy
from mosopi_jax.greedy.gradient import Gradient
from mosopi_jax.greedy.hard import Hard
from mosopi_jax.greedy.kl_penalty import KLPenalty
from mosopi_jax.greedy.kronecker import Kronecker
from mosopi_jax.greedy.mixture import Mixture
from mosopi_jax.greedy.surrogate import Surrogate
from mosopi_jax.greedy.trust_region import TrustRegion

__all__ = [
    "Ascent",
    "Clip",
    "Distillation",
    "Entropy",
    "Gradient",
    "Greedy",
    "Hard",
    "KLPenalty",
    "Kronecker",
    "Mixture",
    "Surrogate",
    "TrustRegion",
]
