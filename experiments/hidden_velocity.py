"""Recurrent and feed-forward networks on Pendulum, with its angular velocity hidden."""

import dataclasses

import trials
from trials import Trial

import mosopi_jax as mosopi


class HiddenVelocity(mosopi.Environment):
    """Observes only the cosine and sine of the angle."""

    pendulum: mosopi.Environment

    @property
    def action_space(self):
        return self.pendulum.action_space

    def reset(self, key):
        state, observation = self.pendulum.reset(key)
        return state, observation[:2]

    def step(self, state, action, key):
        state, outcome = self.pendulum.step(state, action, key)
        return state, dataclasses.replace(outcome, observation=outcome.observation[:2])


def make():
    pendulum = mosopi.make("gymnax:Pendulum-v1")
    return HiddenVelocity(pendulum, episode_length=pendulum.episode_length)


TRIALS = [
    Trial(
        "hidden_velocity:make",
        preset,
        steps,
        {"policy.network": network, "critic.network": network},
        f"`{preset}`, `{network}`",
        evaluation_count=10,
        episode_count=100,
    )
    for preset, steps in {"moppo": 30_000, "ppo": 200_000}.items()
    for network in ("gru", "mlp")
]

if __name__ == "__main__":
    trials.run_trials(TRIALS, trials.parse_arguments(__doc__))
    trials.write_final_returns("docs/results.md", "hidden_velocity", TRIALS)
