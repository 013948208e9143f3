"""The custom task of the golden run directories, which name it as `golden_task:make`."""

import jax
import jax.numpy as jnp

from mosopi_jax.envs import MujocoTask


class Slider(MujocoTask):
    """Push a mass to the origin. The critic also observes its site's position."""

    mjcf = """
    <mujoco>
      <worldbody><body>
        <joint name="x" type="slide" axis="1 0 0" damping="2"/>
        <geom size="0.1" mass="1"/><site name="centre"/>
      </body></worldbody>
      <actuator><motor joint="x" gear="10" ctrlrange="-1 1"/></actuator>
    </mujoco>"""
    substeps = 10
    reads = ("site_xpos",)
    privileged = ("site",)

    def start(self, key):
        return {"qpos": jax.random.uniform(key, (1,), minval=-1, maxval=1)}

    def observe(self, data):
        return {"joint": jnp.concatenate([data.qpos, data.qvel]), "site": data.site_xpos[0]}

    def remember(self, data):
        return data.qpos[0]

    def reward(self, data, action):
        return abs(data.before) - abs(data.qpos[0])


def make():
    return Slider(episode_length=20)
