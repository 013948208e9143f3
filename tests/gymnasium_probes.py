"""Gymnasium environments with known solutions. Each asserts that it is used correctly."""

import threading

import gymnasium
import numpy as np
from gymnasium import spaces


class CheckedEnv(gymnasium.Env):
    """Five steps with a reward of 1. Subclasses override `observe`, `get_info` and `get_reward`."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, terminates=False, failing_step=None):
        self.terminates, self.failing_step = terminates, failing_step
        self.thread_id = threading.get_ident()
        self.seeds, self.total_step_count, self.step_count, self.is_closed = [], 0, None, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.step_count = 0
        return self.observe(), self.get_info()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.step_count < 5, "stepped after the end of the episode"
        assert not self.is_closed and self.thread_id == threading.get_ident()
        self.step_count += 1
        self.total_step_count += 1
        if self.total_step_count == self.failing_step:
            raise KeyError("sensor")
        reward, done = self.get_reward(action), self.step_count == 5
        return self.observe(), reward, done and self.terminates, done, self.get_info()

    def observe(self):
        return np.ones(1, "float32")

    def get_info(self):
        return {}

    def get_reward(self, action):
        return 1.0

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((21, 30, 3), 50 * self.step_count, "uint8")

    def close(self):
        self.is_closed = True


class MaskedCueEnv(CheckedEnv):
    """Rewards the action that equals a cue. `info` masks one wrong action. The best return is 5."""

    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Dict(
        cue=spaces.Tuple(
            [spaces.Discrete(2, start=7), spaces.MultiDiscrete([2, 3], start=[1, -1])]
        ),
        noise=spaces.Dict(
            bits=spaces.MultiBinary(2), matrix=spaces.Box(-1, 1, (2, 2), dtype=np.float64)
        ),
    )

    def observe(self):
        self.cue = int(self.np_random.integers(-1, 2))
        self.illegal_action = (self.cue + 1 + self.np_random.integers(1, 3)) % 3 - 1
        noise = {"bits": np.array([0, 1], "int8"), "matrix": self.np_random.uniform(-1, 1, (2, 2))}
        return {"cue": (8, np.array([2, self.cue])), "noise": noise}

    def get_info(self):
        return {"action_mask": (np.arange(-1, 2) != self.illegal_action).astype("int8")}

    def get_reward(self, action):
        assert action != self.illegal_action
        return float(action == self.cue)


class ImageTargetEnv(CheckedEnv):
    """The best action is 0.4 in every element if the image is bright, and 0 if it is dark."""

    observation_space = spaces.Box(0, 255, (4, 4, 1), "uint8")
    action_space = spaces.Box(-0.1, 0.4, (2, 2), np.float64)

    def observe(self):
        self.is_bright = self.np_random.integers(2)
        return np.full((4, 4, 1), 255 * self.is_bright, "uint8")

    def get_reward(self, action):
        return 1 - 2 * abs(action - 0.4 * self.is_bright).mean()


def make_checked_env(failing_step: int | None = None):
    return CheckedEnv(failing_step=failing_step)


def make_masked_cue_env():
    return MaskedCueEnv()
