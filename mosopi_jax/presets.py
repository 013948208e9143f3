"""Published algorithms, each a choice of components with sizes for the environment and the device.

Every preset takes the same arguments, and returns an `Algorithm`:

- `env`: The environment, whose spaces and control time step set the networks and the targets.
- `backend`: "cpu", "gpu" or "tpu", which sets the batch sizes; by default JAX's default device's.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax

from mosopi_jax import evaluation, greedy
from mosopi_jax.algorithm import Algorithm
from mosopi_jax.config.overrides import configure
from mosopi_jax.data import exploration, sources
from mosopi_jax.envs.protocol import Environment
from mosopi_jax.errors import InputError, resolve_name
from mosopi_jax.models import critics, images, policies
from mosopi_jax.models.convolution import count_positions
from mosopi_jax.models.networks import MLP, Convolution, Network, StridedConvolution
from mosopi_jax.models.normalisation import Normalisation
from mosopi_jax.numerics.backend import get_platform
from mosopi_jax.optimisation.temperature import Temperature
from mosopi_jax.spaces import Box, Discrete, MultiDiscrete

_BACKENDS = ("cpu", "gpu", "tpu")
_IMAGE_CAPACITY = 100_000
_MAX_KRONECKER_IMAGE_SIZE = 8192

PRESETS: dict[str, Callable[..., Algorithm]] = {}


def _register_preset[Preset: Callable[..., Algorithm]](build: Preset) -> Preset:
    """Add `build` to `PRESETS`, resolve its `backend`, and set the fields that presets share."""

    @functools.wraps(build)
    def build_preset(env: Environment, backend: str | None = None) -> Algorithm:
        backend = resolve_name("backend", backend or get_platform(), _BACKENDS)
        precision = "highest" if backend == "cpu" else "default"
        algo = replace(build(env, backend), normalisation=_select_normalisation(env))
        return replace(algo, name=build.__name__, stagger=backend != "cpu", precision=precision)

    PRESETS[build.__name__] = build_preset
    return cast(Preset, build_preset)


def default_steps(algo: Algorithm) -> int:
    """Return the environment steps of a run of `algo` that is given no `steps`."""
    return max(1_000_000 if algo.source.on_policy else 200_000, 400 * algo.steps_per_iteration)


def _is_discrete(env: Environment) -> bool:
    return not isinstance(env.action_space, Box)


def _select_gradient_estimator(env: Environment) -> dict[str, Any]:
    """Return the fields of a step that is pathwise where it can be."""
    action_count = 4 if isinstance(env.action_space, MultiDiscrete) else 1
    return {"pathwise": not _is_discrete(env), "actions": action_count, "standardise": False}


def _list_images(env: Environment, hidden_keys: tuple[str, ...] = ()) -> list[Any]:
    visible_space = policies.drop_keys(hidden_keys, env.observation_space)
    return list(filter(images.is_image, jax.tree.leaves(visible_space)))


def _has_large_image(env: Environment) -> bool:
    return any(map(images.is_large_image, _list_images(env)))


def _get_batch_multiplier(env: Environment, backend: str | None) -> int:
    """Return the ratio of the batch sizes on `backend` to those on a CPU."""
    return 1 if backend == "cpu" else 4 if _has_large_image(env) else 16


def _select_batch_size(env: Environment, backend: str | None) -> int:
    """Return the minibatch size on replay. All sample sizes are multiples of it."""
    return (32 if _has_large_image(env) else 256) * _get_batch_multiplier(env, backend)


def _select_learning_rate(env: Environment, learning_rate: float) -> float:
    """Adam changes a unit's input in proportion to its fan-in, which an image makes large."""
    return learning_rate / 4 if _has_large_image(env) else learning_rate


def _select_normalisation(env: Environment) -> Normalisation:
    """A small uint8 image is standardised: it is often a grid of codes far below 255."""
    return Normalisation(scale_images=_has_large_image(env))


def _select_strided_network(side: int, backend: str | None) -> StridedConvolution:
    """Return at least two convolutions that reduce `side` pixels to at most 12 positions.

    For 84 pixels they are those of Mnih et al.: of 2013 on a CPU, and of 2015 on an accelerator.
    """
    strides: list[int] = []
    while side > 12 or len(strides) < 2:
        strides.append(4 if side >= 48 and not strides else 2)
        side = count_positions(side, 2 * strides[-1], strides[-1])
    kernel_sizes, width = [2 * stride for stride in strides], 16
    if backend != "cpu":
        kernel_sizes, strides, width = [*kernel_sizes, 3], [*strides, 1], 32
    channels = (width,) + (2 * width,) * (len(strides) - 1)
    return StridedConvolution(channels, tuple(kernel_sizes), tuple(strides), (16 * width,), True)


def _select_network(
    env: Environment, backend: str | None, mlp: MLP, hidden_keys: tuple[str, ...] = ()
) -> Network:
    spaces = _list_images(env, hidden_keys)
    if any(map(images.is_large_image, spaces)):
        shapes: Any = (images.get_image_shape(space.shape) for space in spaces)
        return _select_strided_network(max(max(shape[:2]) for shape in shapes), backend)
    if any(images.has_leading_frames(space.shape) for space in spaces):
        return StridedConvolution((16,), (3,), (1,), (128,), mlp.normalise)  # as `Convolution`
    return Convolution(normalise=mlp.normalise) if spaces else mlp


def _select_policy(
    env: Environment, backend: str | None, mlp: MLP, *, squashed: bool
) -> policies.PolicyConfig:
    network = _select_network(env, backend, mlp, env.privileged)
    if _is_discrete(env):
        return policies.Categorical(network)
    return policies.TanhGaussian(network, True) if squashed else policies.Gaussian(network)


def _compute_target_entropy(env: Environment, per_dimension: float) -> float:
    space = env.action_space
    if isinstance(space, Discrete):
        return 0.2 * math.log(space.n)
    if isinstance(space, MultiDiscrete):
        return 0.2 * sum(map(math.log, space.nvec))
    return per_dimension * space.size


def _compute_scaled_target_entropy(env: Environment) -> float:
    """Keep the norm of the action noise constant from three dimensions up.

    A policy trained at this noise level learns a gait with a stability margin.
    """
    action_size = math.prod(env.action_space.shape)
    return _compute_target_entropy(env, 0.17 - math.log(max(action_size / 3, 1)) / 2)


def _count_response_steps(env: Environment) -> float:
    """Return the steps in 45 ms, about the delay before an action affects the reward."""
    return 0.045 / env.control_timestep if env.control_timestep else 3


def _select_n_step(env: Environment) -> int:
    return min(max(round(_count_response_steps(env)), 2), 5)


def _select_initial_time_limit(env: Environment) -> int:
    """Return the steps in 5 s; 0 if episodes are no longer, or the time step is unknown.

    An untrained body overturns within seconds. Unless that ends the episode, most early data would
    be of the overturned body, and the policy would learn to move upside down.
    """
    step_count = round(5 / env.control_timestep) if env.control_timestep else 0
    return step_count if step_count < env.episode_length else 0


def _is_robot(env: Environment) -> bool:
    """Return whether `env` has at least 7 actions at 50 to 60 Hz, as legged robots and arms do."""
    timestep = env.control_timestep or 0
    return math.prod(env.action_space.shape) >= 7 and 0.016 <= round(timestep, 4) <= 0.02


def _select_gamma(env: Environment) -> float:
    return 0.97 if _is_robot(env) else 0.99  # MuJoCo Playground's discount for its robots


@_register_preset
def moppo(env: Environment, backend: str | None = None) -> Algorithm:
    """PPO's clipped step on fresh actions scored by Q, and m Bellman regressions from replay."""
    n, network = _select_n_step(env), MLP((128, 128), normalise=True)
    batch_size, is_discrete = _select_batch_size(env, backend), _is_discrete(env)
    multiplier = _get_batch_multiplier(env, backend)
    capacity, warmup_steps = 100_000 * multiplier, 4096 * multiplier
    num_envs, rollout_length = (16, 16) if backend == "cpu" else (1024, 8)
    if _has_large_image(env):
        capacity, num_envs, rollout_length = _IMAGE_CAPACITY, 16 * multiplier, 16
    return Algorithm(
        greedy=greedy.Clip(
            epsilon=0.3,
            batch_size=batch_size,
            learning_rate=_select_learning_rate(env, 1.5e-3),
            weight_decay=0.2,
        ),
        evaluation=evaluation.Regression(
            evaluation.NStep(n),
            m=5,
            blocks=25,
            batch_size=batch_size,
            learning_rate=_select_learning_rate(env, 1e-3),
            weight_decay=0.1,
        ),
        critic=critics.Q(
            _select_network(env, backend, network),
            ensemble=1 if isinstance(env.action_space, Discrete) else 2,
        ),
        policy=_select_policy(env, backend, network, squashed=True),
        # Uncorrected n-step returns are biased by old behaviour, so larger n samples newer data.
        source=sources.Replay(capacity, warmup_steps, 30 * batch_size, 4 * batch_size, 2 + n // 2),
        exploration=exploration.OnPolicy() if is_discrete else exploration.Correlated(0.5),
        temperature=Temperature(0.01, _compute_scaled_target_entropy(env), rate=0.05),
        gamma=_select_gamma(env),
        num_envs=num_envs,
        rollout_length=rollout_length,
        final_pace=0.03,
        initial_time_limit=_select_initial_time_limit(env),
    )


@_register_preset
def mosopi(env: Environment, backend: str | None = None) -> Algorithm:
    """`moppo` with a pathwise, KL-penalised step and twice the updates: the strongest preset."""
    step = greedy.KLPenalty(
        kl=0.4,
        weight=0.05,
        **_select_gradient_estimator(env),
        batch_size=_select_batch_size(env, backend),
        learning_rate=_select_learning_rate(env, 1e-3),
        weight_decay=0.1,
    )
    base = moppo(env, backend)
    doubled_sizes = {name: 2 * getattr(base.source, name) for name in ("states", "windows")}
    return configure(base, {"greedy": step, "source": doubled_sizes})


@_register_preset
def ppo(env: Environment, backend: str | None = None) -> Algorithm:
    """Proximal policy optimisation: the clipped step, on GAE from the last rollout."""
    multiplier, network = _get_batch_multiplier(env, backend), MLP((64, 64), "tanh")
    if _is_robot(env):  # on an accelerator, the network of MuJoCo Playground's PPO
        network = MLP((128, 128) if backend == "cpu" else (512, 256, 128), "silu")
    batch_size, epoch_count = 256 * multiplier, 10
    num_envs, rollout_length = (32, 64) if backend == "cpu" else (2048, 16)
    if _has_large_image(env):
        batch_size, epoch_count, num_envs, rollout_length = 128 * multiplier, 4, 16 * multiplier, 64
    return Algorithm(
        greedy=greedy.Clip(
            epsilon=0.2,
            epochs=epoch_count,
            batch_size=batch_size,
            learning_rate=_select_learning_rate(env, 5e-4),
        ),
        evaluation=evaluation.Regression(
            evaluation.TDLambda(0.95),
            m=1,
            blocks=epoch_count,
            batch_size=batch_size,
            learning_rate=_select_learning_rate(env, 1e-3),
        ),
        critic=critics.V(_select_network(env, backend, network)),
        policy=_select_policy(env, backend, network, squashed=False),
        source=sources.Rollout(),
        gamma=_select_gamma(env),
        num_envs=num_envs,
        rollout_length=rollout_length,
    )


@_register_preset
def trpo(env: Environment, backend: str | None = None) -> Algorithm:
    """Trust region policy optimisation: `ppo` with a natural gradient under a KL bound."""
    overrides = {} if _is_robot(env) else {"gamma": 0.995}
    return configure(ppo(env, backend), {"greedy": "trust_region"} | overrides)


def _use_kronecker_step(env: Environment, algo: Algorithm) -> Algorithm:
    value_count = sum(math.prod(space.shape) for space in _list_images(env, env.privileged))
    if value_count > _MAX_KRONECKER_IMAGE_SIZE:
        raise InputError(
            "the Kronecker step needs an MLP, and inverts a matrix with a row per input, so images"
            f" may have at most {_MAX_KRONECKER_IMAGE_SIZE:,} values; got {value_count:,}. Use trpo"
            " or motrpo"
        )
    dense = algo.policy.network.dense
    return configure(algo, {"greedy": "kronecker"} | ({} if dense else {"policy.network": "mlp"}))


@_register_preset
def acktr(env: Environment, backend: str | None = None) -> Algorithm:
    """`trpo` with the Fisher matrix factored by K-FAC."""
    return configure(
        _use_kronecker_step(env, trpo(env, backend)),
        {"evaluation.estimator.lam": 0.97, "final_pace": 0.3},
    )


@_register_preset
def cpi(env: Environment, backend: str | None = None) -> Algorithm:
    """Conservative policy iteration: `ppo` with a mixture of the old policy and a greedy one."""
    return configure(ppo(env, backend), {"greedy": "mixture"})


@_register_preset
def a2c(env: Environment, backend: str | None = None) -> Algorithm:
    """Advantage actor-critic: one policy gradient step on each short rollout."""
    step = greedy.Gradient(learning_rate=_select_learning_rate(env, 3e-3))
    overrides = {"evaluation.blocks": 4, "rollout_length": 8}
    return configure(ppo(env, backend), {"greedy": step} | overrides)


@_register_preset
def sac(env: Environment, backend: str | None = None) -> Algorithm:
    """Soft actor-critic: the entropy step, twin critics, Polyak targets, an update a step."""
    batch_size, network = _select_batch_size(env, backend), MLP((256, 256))
    capacity = _IMAGE_CAPACITY if _has_large_image(env) else 1_000_000
    return Algorithm(
        greedy=greedy.Entropy(
            **_select_gradient_estimator(env),
            batch_size=batch_size,
            learning_rate=3e-4,
        ),
        evaluation=evaluation.Regression(
            m=1, blocks=1, batch_size=batch_size, learning_rate=3e-4, target_rate=0.005
        ),
        critic=critics.Q(_select_network(env, backend, network), ensemble=2),
        policy=_select_policy(env, backend, network, squashed=True),
        source=sources.Replay(capacity, 5000, batch_size, batch_size),
        temperature=Temperature(0.1, _compute_target_entropy(env, -1.0), rate=3e-4),
        gamma=_select_gamma(env),
        num_envs=1 if backend == "cpu" else batch_size // 32,
        rollout_length=1,
        final_pace=1.0,
    )


@_register_preset
def dqn(env: Environment, backend: str | None = None) -> Algorithm:
    """Deep Q-learning, which is value iteration: the argmax of Q, and one regression."""
    overrides = {"evaluation.m": 1, "evaluation.estimator": "one_step"}
    if _has_large_image(env):  # only the diagnostics read these states
        overrides["source.states"] = 4 * _select_batch_size(env, backend)
    return configure(ampi(env, backend), {"greedy.classify": False} | overrides)


@_register_preset
def ampi(env: Environment, backend: str | None = None) -> Algorithm:
    """Approximate modified policy iteration: a classifier of best actions, and m regressions."""
    return configure(
        replace(
            moppo(env, backend), exploration=exploration.EpsilonGreedy(), temperature=Temperature()
        ),
        {"greedy": "hard", "greedy.classify": True, "evaluation.estimator": "one_step"},
    )


@_register_preset
def motrpo(env: Environment, backend: str | None = None) -> Algorithm:
    """`moppo` with TRPO's step."""
    overrides = {
        "greedy.kl": 0.05,
        "greedy.damping": 0.01,
        "source.states": 8 * _select_batch_size(env, backend),
    }
    return configure(moppo(env, backend), {"greedy": "trust_region"} | overrides)


@_register_preset
def moacktr(env: Environment, backend: str | None = None) -> Algorithm:
    """`moppo` with ACKTR's step."""
    overrides = {
        "greedy.kl": 0.05,
        "greedy.decay": 0.9,
        "source.states": 16 * _select_batch_size(env, backend),
    }
    return configure(_use_kronecker_step(env, moppo(env, backend)), overrides)


@_register_preset
def mocpi(env: Environment, backend: str | None = None) -> Algorithm:
    """`moppo` with CPI's step."""
    # An argmax ignores the size of advantages, so a large entropy bonus would dominate it.
    overrides = {"greedy.rate": 0.4, "temperature.ceiling": 0.03}
    return configure(moppo(env, backend), {"greedy": "mixture"} | overrides)


@_register_preset
def mosac(env: Environment, backend: str | None = None) -> Algorithm:
    """`moppo` with SAC's step: SAC with m regressions in place of Polyak averaging."""
    step = {"kind": "entropy"} | _select_gradient_estimator(env)
    return configure(moppo(env, backend), {"greedy": step})
