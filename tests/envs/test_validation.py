"""`check_shapes` and `check_env` report each error in a custom environment."""

import re

import jax
import jax.numpy as jnp
import pytest

from mosopi_jax.envs import Environment, MujocoTask, Outcome, check_env, check_shapes
from mosopi_jax.errors import InputError
from mosopi_jax.spaces import Box, Discrete, Tensor


class RandomWalkEnv(Environment):
    action_space = Box(-1, 1, 2)

    def reset(self, key):
        position = jax.random.normal(key, (2,))
        return {"position": position, "step_count": 0}, position

    def step(self, state, action, key):
        position = state["position"] + action
        return {"position": position, "step_count": state["step_count"] + 1}, Outcome(
            position, -jnp.sum(position**2)
        )


class SliderTask(MujocoTask):
    mjcf = """<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size="1"/>
        </body></worldbody><actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>"""

    def start(self, key):
        return {"qpos": jax.random.normal(key, (1,))}

    def observe(self, data):
        return data.qpos

    def reward(self, data, action):
        return data.qvel[0]


def make_variant(base, **members):
    return type("CustomEnv", (base,), members)()


def override_step(function):
    return {"step": lambda self, state, action, key: function(state, state["position"])}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"action_space": (2,)}, "action_space must be"),
        ({"reset": lambda self, key: jnp.zeros(2)}, "reset must return (state, observation)"),
        ({"reset": lambda self, key: (0, [0.0, 1.0])}, "observation is a list"),
        ({"reset": lambda self, key: (0, {"a": {"b": [1.0]}})}, "['a']['b'] is a list"),
        ({"reset": lambda self, key: (0, jnp.zeros(0))}, "observation is empty"),
        ({"reset": lambda self, key: 1 / 0}, "reset failed at test_validation.py:"),
        ({"observation_space": Tensor((3,))}, "is float32[2], but its space"),
        ({"observation_space": {"a": Tensor((2,))}}, "observation_space has"),
        ({"privileged": ("missing",)}, "privileged is ('missing',)"),
        (override_step(lambda s, x: (s, x, 0.0, False)), "step must return (state, Outcome("),
        (override_step(lambda s, x: (s, Outcome(x, x))), "reward must be a scalar"),
        (override_step(lambda s, x: (s, Outcome(x, None))), "reward must be a scalar"),
        (override_step(lambda s, x: (s, Outcome(x, 0.0, x > 0))), "terminated must be a scalar"),
        (
            override_step(lambda s, x: (s, Outcome(x[:1], 0.0))),
            "observation has shape (2,) from reset",
        ),
        (
            override_step(lambda s, x: (s | {"new": x}, Outcome(x, 0.0))),
            "step returns state['new']",
        ),
        (
            override_step(lambda s, x: (s | {"step_count": 0.5}, Outcome(x, 0.0))),
            "['step_count'] has dtype int32",
        ),
        (
            override_step(lambda s, x: (s, Outcome(x, 1 if x[0] else 0))),
            "TracerBoolConversionError",
        ),
    ],
)
def test_check_shapes_reports_protocol_violation(members, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check_shapes(make_variant(RandomWalkEnv, **members))


def test_check_shapes_reports_non_array_field():
    class LabelledEnv(RandomWalkEnv):
        label: str = "custom"

    with pytest.raises(InputError, match=r"LabelledEnv\.label is not an array"):
        check_shapes(LabelledEnv())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"mjcf": "nowhere.xml"}, "cannot compile the MJCF model"),
        ({"mjcf": SliderTask.mjcf.replace('ctrlrange="-1 1"', "")}, "no ctrlrange"),
        ({"substeps": 0}, "substeps must be at least 1"),
        ({"reads": "xpos"}, "reads must be a tuple"),
        ({"reads": ("site_pos",)}, "did you mean 'site_xpos'"),
        ({"mjcf": 3}, "an MjSpec or an MjModel; got 3"),
        ({"substeps": True}, "substeps must be an integer; got True"),
        ({"reads": (3,)}, "reads must be a tuple of names"),
        ({"unbounded": (1,)}, "a qpos of size 1; got 1"),
        ({"unbounded": 0}, "unbounded must be a tuple of indices; got 0"),
        ({"unbounded": (0.0,)}, "unbounded must be an integer; got 0.0"),
        ({"mjx_options": 3}, "mjx_options must be a mapping"),
        ({"mjx_options": {"iteration": 3}}, "MjOption fields as keys; got 'iteration'"),
        ({"mjx_options": {"iterations": "many"}}, "mjx_options['iterations'] must be"),
        ({"start": lambda self, key: (0, 0)}, "must return a dictionary"),
        ({"start": lambda self, key: {"qpso": 0}}, "start returns 'qpso'"),
        ({"start": lambda self, key: {"qpos": jnp.zeros(2)}}, "qpos of shape (2,); expected (1,)"),
        ({"observe": lambda self, data: data.xpos}, "in the task's `reads`"),
    ],
)
def test_check_shapes_reports_invalid_mujoco_task(members, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check_shapes(make_variant(SliderTask, **members))


@pytest.mark.parametrize(
    "arguments", [{"engine": 3}, {"randomisation_ranges": {"mass": (0.8, 1.2)}}]
)
def test_mujoco_task_reports_invalid_argument(arguments):
    with pytest.raises(InputError, match=f"{next(iter(arguments))} must be"):
        SliderTask(**arguments)


def test_unsupported_solver_raises_on_mjx_only():
    class PgsSliderTask(SliderTask):
        mjcf = SliderTask.mjcf.replace("<mujoco>", '<mujoco><option solver="PGS"/>')

    check_shapes(PgsSliderTask(engine="native"))
    with pytest.raises(InputError, match="use the native engine"):
        check_shapes(PgsSliderTask(engine="mjx"))


def override_step_with_late_nan(terminates):
    def step(self, state, action, key):
        step_count = state["step_count"] + 1
        return state | {"step_count": step_count}, Outcome(
            action, jnp.log(3.0 - step_count), terminates & (step_count == 2)
        )

    return {"step": step}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (override_step_with_late_nan(terminates=False), "reward is NaN or infinite at step 3"),
        (
            override_step(lambda s, x: (s, Outcome(x / 0, 0.0))),
            "observation is NaN or infinite at step 1",
        ),
        (
            override_step(lambda s, x: (s, Outcome(x, 0.0, broken=True))),
            "simulation fails at step 1",
        ),
        (
            {
                "observation_space": Discrete(3),
                "reset": lambda self, key: (0, 3),
                "step": lambda self, state, action, key: (0, Outcome(0, 0.0)),
            },
            "observation is outside Discrete(n=3) after reset",
        ),
    ],
)
def test_check_env_reports_invalid_value(members, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check_env(make_variant(RandomWalkEnv, **members))


def test_check_env_ignores_values_after_termination():
    check_env(make_variant(RandomWalkEnv, **override_step_with_late_nan(terminates=True)))
