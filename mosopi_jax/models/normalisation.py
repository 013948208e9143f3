"""Running statistics that normalise observations and rewards."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree, Scalar

from mosopi_jax.models.images import is_image
from mosopi_jax.models.memory import get_inputs
from mosopi_jax.numerics import Number
from mosopi_jax.numerics.statistics import RunningStatistics
from mosopi_jax.numerics.trees import merge_leading_axes
from mosopi_jax.part import Part, number, option
from mosopi_jax.spaces import ACTION_MASK_KEY, ArraySpace, ObservationSpace, Tensor

_MAX_OUTLIER_RATE = 1 / 2000
_TOLERATED_OUTLIER_EXCESS = 2
_MAX_OUTLIER_EXCESS = 8


class _LeafNormaliser(eqx.Module):
    space: ArraySpace = eqx.field(static=True)
    moments: RunningStatistics | None
    is_action_mask: bool = eqx.field(static=True, default=False)
    is_scaled_image: bool = eqx.field(static=True, default=False)

    def __call__(self, observation: Array) -> Array:
        if self.is_action_mask:
            return observation != 0
        if not isinstance(self.space, Tensor):
            return self.space.encode_one_hot(observation)
        observation = observation.astype(float)
        if self.is_scaled_image:
            return observation * (1 / 255)
        return self.moments.standardise(observation) if self.moments else observation

    def update_statistics(self, observations: Array, valid: Bool[Array, " n"]) -> Self:
        if not self.moments:
            return self
        values = observations.astype(float)
        clipped = jnp.clip(values, *self.moments.compute_inlier_bounds(values))
        return type(self)(self.space, self.moments.update_statistics(clipped, valid))


def get_action_mask(features: PyTree[Array]) -> Bool[Array, " size"] | None:
    """Return the action mask among `features`, if one is obeyed. No other feature is boolean."""
    inputs = get_inputs(features)
    mask = inputs.get(ACTION_MASK_KEY) if isinstance(inputs, dict) else None
    return mask if eqx.is_array(mask) and mask.dtype == bool else None  # type: ignore[union-attr]


def _is_leaf_normaliser(node: object) -> bool:
    return isinstance(node, _LeafNormaliser)


class ObservationNormaliser(eqx.Module):
    """Maps raw observations, one or a batch, to features."""

    features: PyTree[_LeafNormaliser]

    def __call__(self, observation: PyTree[Array]) -> PyTree[Array]:
        return jax.tree.map(
            _LeafNormaliser.__call__, self.features, observation, is_leaf=_is_leaf_normaliser
        )

    def update_statistics(
        self, observations: PyTree[Array], valid: Bool[Array, "time envs"]
    ) -> Self:
        """Merge the `valid` ones of `observations`, which have leading axes (time, envs)."""

        def update_leaf(normaliser: _LeafNormaliser, batch: Array) -> _LeafNormaliser:
            return normaliser.update_statistics(merge_leading_axes(batch), valid.ravel())

        return type(self)(
            jax.tree.map(update_leaf, self.features, observations, is_leaf=_is_leaf_normaliser)
        )

    @property
    def space(self) -> ObservationSpace:
        return jax.tree.map(
            lambda normaliser: normaliser.space, self.features, is_leaf=_is_leaf_normaliser
        )

    def make_dummy_features(self) -> PyTree[Array]:
        """Return the features of a zero observation, to initialise networks with."""
        return self(jax.tree.map(lambda space: jnp.zeros(space.shape, space.dtype), self.space))


class RewardLimit(eqx.Module):
    """The magnitude at which rewards are clipped, so that a rare outlier cannot stall learning."""

    moments: RunningStatistics
    outlier_excess: Scalar
    """Recent outliers in excess of `_MAX_OUTLIER_RATE`: a one-sided CUSUM."""
    max_abs_reward: Scalar

    def update_limit(self, rewards: Float[Array, " n"], min_limit: Scalar) -> Self:
        """Return the limit that applies to `rewards`. It is at least `min_limit`."""
        low, high = self.moments.compute_inlier_bounds(rewards)
        limit = jnp.maximum(jnp.maximum(-low, high), min_limit)
        excess = self.outlier_excess + (abs(rewards) > limit).sum()
        excess = jnp.clip(excess - _MAX_OUTLIER_RATE * len(rewards), 0, _MAX_OUTLIER_EXCESS)
        # Outliers that recur are part of the task, so each further one raises the limit tenfold.
        factor = 10 ** jax.nn.relu(excess - _TOLERATED_OUTLIER_EXCESS)
        margin = jnp.where(factor > 1, (factor - 1) * limit, 0)
        inliers = jnp.clip(rewards, low - margin, high + margin)
        moments = self.moments.update_statistics(inliers, jnp.ones(len(rewards)))
        return type(self)(moments, excess, jnp.minimum(factor * limit, jnp.finfo("float32").max))


class ReturnStatistics(eqx.Module):
    """Running statistics of discounted sums of clipped rewards."""

    discounted_return: Float[Array, " envs"]
    moments: RunningStatistics
    max_abs_return: Scalar
    reward_limit: RewardLimit

    def update_statistics(
        self,
        rewards: Float[Array, "time envs"],
        terminated: Bool[Array, "time envs"],
        gamma: Number,
    ) -> Self:
        """Merge a rollout's `rewards`, discounted by `gamma` up to where it is `terminated`."""

        # A time limit does not stop the sum, as it does not stop the value.
        def accumulate(discounted_return: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, terminated = step
            discounted_return = gamma * discounted_return + reward
            return jnp.where(terminated, 0, discounted_return), discounted_return

        min_limit = jnp.where(self.moments.count > 0, self._root_mean_square, 0)
        limit = self.reward_limit.update_limit(rewards.ravel(), min_limit)
        rewards = jnp.clip(rewards, -limit.max_abs_reward, limit.max_abs_reward)
        discounted_return, returns_per_step = jax.lax.scan(
            accumulate, self.discounted_return, (rewards, terminated)
        )
        moments = self.moments.update_statistics(
            returns_per_step.ravel(), jnp.ones(returns_per_step.size)
        )
        max_abs_return = jnp.maximum(self.max_abs_return, abs(returns_per_step).max())
        return type(self)(discounted_return, moments, max_abs_return, limit)

    @property
    def _root_mean_square(self) -> Scalar:
        return jnp.sqrt(self.moments.variance + self.moments.mean**2)

    @property
    def return_scale(self) -> Scalar:
        """The typical magnitude of a discounted return, in raw reward units."""
        # A rare reward barely moves the mean square, so the largest return bounds the scale too.
        return jnp.maximum(jnp.maximum(self._root_mean_square, self.max_abs_return / 5), 1e-12)


class Normalisation(Part):
    """Normalisation of observations and rewards. Data is stored raw, and normalised when read.

    Args:
        observations: Whether to standardise observations by their running statistics.
        rewards: Whether to clip outliers among the rewards, and to scale them.
        return_size: The root mean square of the scaled discounted returns.
        scale_images: Whether uint8 images are divided by 255, in place of any standardisation.
    """

    observations: bool = option(True, "Observation normalisation, by running mean and variance.")
    rewards: bool = option(
        True, "Reward normalisation: clip outliers, and scale returns to `return_size`."
    )
    return_size: float = number(
        5.0, "Reward scale: the root mean square of normalised returns.", above=0
    )
    scale_images: bool = option(False, "Divide uint8 images by 255, without running statistics.")

    def init_observation_normaliser(
        self, space: ObservationSpace, has_action_mask: bool = False
    ) -> ObservationNormaliser:
        def init_leaf(leaf: ArraySpace) -> _LeafNormaliser:
            if self.scale_images and leaf.dtype == "uint8" and is_image(leaf):
                return _LeafNormaliser(leaf, None, is_scaled_image=True)
            is_standardised = (
                self.observations and isinstance(leaf, Tensor) and leaf.dtype != "bool"
            )
            return _LeafNormaliser(
                leaf, RunningStatistics.create(leaf.shape) if is_standardised else None
            )

        normalisers = jax.tree.map(init_leaf, space)
        if has_action_mask:
            mask_space = normalisers[ACTION_MASK_KEY].space
            normalisers[ACTION_MASK_KEY] = _LeafNormaliser(mask_space, None, is_action_mask=True)
        return ObservationNormaliser(normalisers)

    def init_return_statistics(self, num_envs: int) -> ReturnStatistics:
        limit = RewardLimit(RunningStatistics.create(), jnp.zeros(()), jnp.zeros(()))
        return ReturnStatistics(
            jnp.zeros(num_envs), RunningStatistics.create(), jnp.zeros(()), limit
        )

    def get_max_abs_reward(self, statistics: ReturnStatistics) -> Scalar:
        return (
            statistics.reward_limit.max_abs_reward if self.rewards else jnp.full((), jnp.inf, float)
        )

    def compute_reward_scale(
        self, statistics: ReturnStatistics, max_abs_value: float | None = None
    ) -> Scalar:
        """Return the factor on rewards. It also keeps all returns so far within `max_abs_value`."""
        if not self.rewards:
            return jnp.ones(())
        scale = self.return_size / statistics.return_scale
        if max_abs_value is None:
            return scale
        return jnp.minimum(scale, max_abs_value / statistics.max_abs_return)
