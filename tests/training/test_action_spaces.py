"""Action masks, factored and matrix-shaped actions, and nested observations."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax import Box, Discrete, MultiDiscrete, Outcome
from mosopi_jax.models.distributions import Categorical, MultiCategorical, sample_with_uniform
from mosopi_jax.spaces import get_legal_actions

KEY = jax.random.key(0)


class MaskedEnv(mosopi.Environment):
    """Each factor's reward is its index. An illegal action is a simulation failure."""

    counts: tuple = eqx.field(static=True, default=(4,))
    mask_dtype: str = eqx.field(static=True, default="bool")
    episode_length: int = eqx.field(static=True, default=4, kw_only=True)

    @property
    def action_space(self):
        return MultiDiscrete(self.counts) if len(self.counts) > 1 else Discrete(*self.counts)

    @property
    def offsets(self):
        return np.cumsum([0, *self.counts[:-1]])

    def reset(self, key):
        mask = jax.random.bernoulli(key, 0.4, (sum(self.counts),))
        mask = mask.at[self.offsets + 1].set(True)
        return mask, {"action_mask": mask.astype(self.mask_dtype), "body": {"time": jnp.ones(1)}}

    def step(self, state, action, key):
        is_legal = state[self.offsets + action].all()
        next_state, observation = self.reset(key)
        return next_state, Outcome(observation, 1.0 * action.sum(), broken=~is_legal)

    def get_best_actions(self, masks):
        factor_masks = np.split(masks, self.offsets[1:], axis=1)
        actions = [(mask * np.arange(mask.shape[1])).argmax(1) for mask in factor_masks]
        return np.stack(actions, 1).reshape(len(masks), *self.action_space.shape)


class MatrixEnv(mosopi.Environment):
    """The best action is `GOAL`. The critic observes a nested, privileged key."""

    episode_length: int = eqx.field(static=True, default=2, kw_only=True)

    @property
    def action_space(self):
        return Box(np.zeros((2, 3)), np.arange(1, 7).reshape(2, 3))

    @property
    def privileged(self):
        return ("hidden",)

    def reset(self, key):
        return (), {"arm": {"angle": jnp.ones(1)}, "hidden": {"mass": jnp.ones(2)}}

    def step(self, state, action, key):
        return (), Outcome(self.reset(key)[1], -abs(action - GOAL).sum())


GOAL = np.array([[0.7, 0.5, 2.0], [1.0, 4.0, 2.0]])


def run_onnx_model(run_directory, inputs):
    onnxruntime = pytest.importorskip("onnxruntime")
    mosopi.export(run_directory, run_directory / "policy.onnx")
    return onnxruntime.InferenceSession(run_directory / "policy.onnx").run(None, inputs)[0]


@jax.jit
def sample_behaviour(logits, action_mask, last_action):
    space = MultiDiscrete((2, 3))
    legal_mask = get_legal_actions(space, action_mask)
    policy = MultiCategorical(Categorical.from_logits(space.split_factors(logits), legal_mask))
    behaviour = policy.condition_on_noise(policy.get_noise(last_action), 0.5)
    keys = jax.random.split(KEY, (2, 4000))
    return jax.vmap(lambda *keys: sample_with_uniform(behaviour, 0.3, *keys))(*keys)


@pytest.mark.parametrize("seed", range(8))
def test_masked_behaviour_takes_legal_actions_with_their_stored_probabilities(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(5) < 0.6
    actions, log_probs = sample_behaviour(rng.normal(size=5), mask, rng.integers([2, 3]))
    legal = [np.flatnonzero(row if row.any() else ~row) for row in (mask[:2], mask[2:])]
    unique, indices, counts = np.unique(actions, axis=0, return_index=True, return_counts=True)
    assert unique.tolist() == [[first, second] for first in legal[0] for second in legal[1]]
    np.testing.assert_allclose(np.exp(log_probs)[indices], counts / 4000, atol=0.03)
    assert np.exp(log_probs)[indices].sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "counts", "mask_dtype", "overrides"),
    [
        ("ppo", (3, 5), "int8", {"exploration": "correlated"}),
        ("moppo", (3, 5), "bool", {"exploration": "repeated"}),
        ("moppo", (4,), "float32", {"greedy": "mixture"}),
        ("moppo", (4,), "bool", {"greedy": "trust_region"}),
        ("moppo", (4,), "bool", {"greedy": "hard", "exploration": "epsilon_greedy"}),
        ("moppo", (4,), "bool", {"greedy": {"kind": "hard", "classify": True, "epsilon": 0.2}}),
    ],
)
def test_policy_learns_the_best_legal_action_and_takes_no_other(
    tmp_path, preset, counts, mask_dtype, overrides
):
    env = MaskedEnv(counts, mask_dtype)
    mosopi.check_env(env)
    algo = mosopi.configure(make_small_algorithm(preset, env), overrides)
    [run] = mosopi.sweep(algo, env, steps=12_000, out=tmp_path, progress=False).runs
    assert not any(row["blow_ups"] or row.get("eval_failures") for row in run.metrics)
    masks, observations = jax.device_get(jax.vmap(env.reset)(jax.random.split(KEY, 200)))
    actions = mosopi.load_policy(tmp_path)(observations)
    assert (actions == env.get_best_actions(masks)).mean() > 0.9
    inputs = {"action_mask": observations["action_mask"], "body.time": observations["body"]["time"]}
    np.testing.assert_array_equal(run_onnx_model(tmp_path, inputs), actions)


@pytest.mark.slow
def test_matrix_actions_and_nested_observations_resume_and_export(tmp_path):
    env = MatrixEnv()
    mosopi.check_env(env)
    options = {"out": tmp_path, "horizon": 6000, "progress": False}
    mosopi.sweep(make_small_algorithm("moppo", env), env, steps=3000, **options)
    mosopi.resume(tmp_path, steps=6000, env=env, progress=False)
    action = mosopi.load_policy(tmp_path)({"arm": {"angle": np.ones(1)}})
    np.testing.assert_allclose(action, GOAL, atol=0.4)
    exported_actions = run_onnx_model(tmp_path, {"arm.angle": np.ones((1, 1), "float32")})
    np.testing.assert_allclose(exported_actions, [action], atol=1e-4)


def test_box_has_the_shape_of_its_bounds_or_size():
    assert Box(-1, 1, (2, 3)) == Box(-np.ones((2, 3)), 1) != Box(-np.ones((2, 3)), 1, 6)
    space, unit_actions = MatrixEnv().action_space, np.linspace(-1, 1, 12).reshape(2, 6)
    assert space.from_unit(unit_actions)[1, 1, 2] == 6
    np.testing.assert_allclose(
        space.to_unit(space.from_unit(unit_actions)), unit_actions, atol=1e-6
    )


class ShortMaskEnv(MaskedEnv):
    action_space = Discrete(5)


class PrivilegedMaskEnv(MaskedEnv):
    privileged = ("action_mask",)


@pytest.mark.parametrize(
    ("preset", "env", "reason"),
    [
        ("ppo", ShortMaskEnv(), r"must have shape \(5,\)"),
        ("ppo", PrivilegedMaskEnv(), "cannot be privileged"),
        ("dqn", MaskedEnv((2, 2)), "MultiDiscrete does not enumerate"),
    ],
)
def test_unusable_mask_or_greedy_step_is_rejected(preset, env, reason):
    with pytest.raises(mosopi.InputError, match=reason):
        mosopi.init(mosopi.presets.PRESETS[preset](env), env, KEY, steps=100)


@pytest.mark.parametrize("nvec", [3, [], [2, 0], [2.5], "23", [[2, 3]]])
def test_multi_discrete_rejects_invalid_counts(nvec):
    with pytest.raises(mosopi.InputError, match="nvec"):
        MultiDiscrete(nvec)
