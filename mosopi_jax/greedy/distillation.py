"""Imitation of a teacher as a greedy step."""

from typing import Any, ClassVar

import jax
from jaxtyping import Scalar

from mosopi_jax.greedy.base import Ascent
from mosopi_jax.greedy.surrogate import Surrogate
from mosopi_jax.models.distributions import Distribution, Normal, TanhNormal
from mosopi_jax.numerics.statistics import compute_weighted_mean
from mosopi_jax.part import number


class Distillation(Ascent):
    """Fits a teacher's deterministic actions in the states that the student visits (DAgger).

    The loss is the cross-entropy of a discrete action, or the expected squared error of a
    continuous one, so the two policies may have different distributions (Ross et al., 2011).

    Args:
        gain_weight: The weight of the usual gain, with which the student can surpass the teacher.
    """

    gain_weight: float = number(
        0.0, "Weight of the policy gradient objective, beside imitation.", at_least=0
    )

    needs_teacher: ClassVar[bool] = True

    def objective(self, surrogate: Surrogate, new: Distribution) -> Scalar:
        batch: Any = surrogate.batch
        if isinstance(new, Normal):
            resample = jax.vmap(lambda x: new.transform_noise(batch.old.get_noise(x)), 1, 1)
            actions = resample(batch.actions)
            if isinstance(new, TanhNormal):  # a clipped action would have no gradient
                actions = new.squash(actions)
            similarity = -((actions - batch.teacher_actions[:, None]) ** 2).mean((1, 2))
        else:
            similarity = new.log_prob(batch.teacher_actions)
        imitation = compute_weighted_mean(similarity, batch.weights.sum(1))
        return imitation + self.gain_weight * surrogate.gain(new)
