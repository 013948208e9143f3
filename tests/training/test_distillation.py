"""A student imitates a teacher that sees privileged observations."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import TargetTrackingEnv, assert_trees_close, make_small_algorithm

import mosopi_jax as mosopi
from mosopi_jax import Box, Discrete, Outcome, cli
from mosopi_jax.training.initialisation import init_networks
from mosopi_jax.training.teacher import check_teacher

KEY = jax.random.key(0)


class DifferenceEnv(mosopi.Environment):
    """The best action is the change of `signal`: it is privileged, but a history shows it."""

    discrete: bool = eqx.field(static=True, default=False)
    observation_history: int = eqx.field(static=True, default=1)
    reward_scale: float = 1.0
    episode_length: int = eqx.field(static=True, default=5, kw_only=True)

    privileged = ("change",)

    @property
    def action_space(self):
        return Discrete(2) if self.discrete else Box(-2, 2)

    def observe(self, signals):
        return {"signal": signals[-self.observation_history :], "change": jnp.diff(signals)}

    def reset(self, key):
        signals = jax.random.uniform(key, (2,))
        return signals, self.observe(signals)

    def step(self, state, action, key):
        change = state[1] - state[0]
        reward = action == (change > 0) if self.discrete else -((action[0] - change) ** 2)
        signals = jnp.append(state[1], jax.random.uniform(key))
        return signals, Outcome(self.observe(signals), self.reward_scale * reward)


def make_untrained_teacher(env, **overrides):
    algo = make_small_algorithm("ppo", env, policy__privileged=True, **overrides)
    arguments = algo, env.observation_space, env.privileged, env.action_space, KEY
    return jax.eval_shape(lambda: init_networks(*arguments)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("teacher_preset", "student_preset", "discrete"),
    [("moppo", "ppo", False), ("ppo", "moppo", True)],
)
def test_student_with_history_learns_from_teacher_without_rewards(
    tmp_path, teacher_preset, student_preset, discrete
):
    teacher_env = DifferenceEnv(discrete)
    teacher_algo = make_small_algorithm(teacher_preset, teacher_env, policy__privileged=True)
    mosopi.sweep(teacher_algo, teacher_env, steps=6000, out=tmp_path / "teacher", progress=False)

    env = DifferenceEnv(discrete, observation_history=2, reward_scale=0.0)
    algo = make_small_algorithm(student_preset, env, greedy="distillation")
    options = {"teacher": tmp_path / "teacher", "horizon": 3200, "progress": False}
    [expected] = mosopi.sweep(algo, env, steps=3200, **options).runs
    mosopi.sweep(algo, env, steps=320, out=tmp_path / "student", **options)
    # The student keeps the weights that the teacher had when it began.
    mosopi.resume(tmp_path / "teacher", steps=7000, env=teacher_env, progress=False)
    [run] = mosopi.resume(tmp_path / "student", steps=3200, env=env, progress=False).runs
    assert_trees_close(run.policy, expected.policy)

    (tmp_path / "teacher").rename(tmp_path / "moved")
    signals = np.random.default_rng(0).random((200, 2))
    actions, changes = (
        mosopi.load_policy(tmp_path / "student")({"signal": signals}),
        np.diff(signals),
    )
    if discrete:
        assert (actions == (changes[:, 0] > 0)).mean() > 0.9
    else:
        assert abs(actions - changes).mean() < 0.1  # the best constant has 0.33
    with pytest.raises(mosopi.InputError, match="cannot load the teacher"):
        mosopi.resume(tmp_path / "student", steps=4000, env=env)


@pytest.mark.parametrize(
    ("env", "greedy", "teacher_overrides", "reason"),
    [
        (DifferenceEnv(), "distillation", None, "needs a teacher"),
        (DifferenceEnv(), "clip", {}, "only the distillation step"),
        (DifferenceEnv(True), "distillation", {}, "the teacher acts in Box"),
        (DifferenceEnv(), "distillation", {"policy__network": "gru"}, "cannot be recurrent"),
    ],
)
def test_unusable_teacher_is_rejected(env, greedy, teacher_overrides, reason):
    algo, teacher = make_small_algorithm("ppo", env, greedy=greedy), None
    if teacher_overrides is not None:
        teacher = make_untrained_teacher(DifferenceEnv(), **teacher_overrides)
    with pytest.raises(mosopi.InputError, match=reason):
        check_teacher(algo, env, teacher)


def test_teacher_that_reads_other_observations_is_rejected():
    class OtherEnv(TargetTrackingEnv):
        action_space = Box(-2, 2)

    algo = make_small_algorithm("ppo", OtherEnv(), greedy="distillation")
    with pytest.raises(mosopi.InputError, match=r"reads observation\['change'\]"):
        check_teacher(algo, OtherEnv(), make_untrained_teacher(DifferenceEnv()))


def test_command_reports_missing_teacher_before_it_creates_a_directory(tmp_path, capsys):
    argv = "train ppo --env FrozenLake-v1 --greedy distillation --teacher".split()
    assert cli.main([*argv, str(tmp_path / "absent"), "--out", str(tmp_path / "out")])
    assert "cannot load the teacher" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
