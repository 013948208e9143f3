"""A tabular MDP as an environment, to compare sampled algorithms with exact solutions."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from mosopi_jax.envs.protocol import Environment, Outcome
from mosopi_jax.errors import InputError
from mosopi_jax.exact import tables
from mosopi_jax.spaces import Discrete
from mosopi_jax.validation import convert_numpy_integer

State = Int[Array, ""]


def _sample_index(key: PRNGKeyArray, probability: Float[ArrayLike, " n"]) -> Int[Array, ""]:
    return jax.random.categorical(key, jnp.log(probability)).astype(jnp.int32)


class TableEnvironment(Environment):
    """An environment that samples a tabular MDP. The observation is the state's index.

    Args:
        table: The MDP, as from `exact.from_arrays` or `exact.load`.
        episode_length: The time limit, in steps.
    """

    table: tables.Table
    episode_length: int = eqx.field(
        static=True, default=100, converter=convert_numpy_integer, kw_only=True
    )

    def __check_init__(self) -> None:
        if not isinstance(self.table, tables.Table):
            raise InputError(
                "TableEnvironment.table must be a Table, as from exact.from_arrays or exact.load; "
                f"got {type(self.table).__name__}"
            )

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.table.n_actions)

    @property
    def observation_space(self) -> Discrete:
        return Discrete(self.table.n_states)

    def to_host(self) -> Environment:
        return self

    def reset(self, key: PRNGKeyArray) -> tuple[State, State]:
        state = _sample_index(key, self.table.start)
        return state, state

    def step(self, state: State, action: Array, key: PRNGKeyArray) -> tuple[State, Outcome]:
        table = jax.tree.map(jnp.asarray, self.table)  # NumPy cannot be indexed by a tracer
        outcome_index = state, action, _sample_index(key, table.probability[state, action])
        successor = table.successor[outcome_index]
        return successor, Outcome(
            successor, table.reward[outcome_index], table.terminated[outcome_index]
        )


def make_table_env(name: str) -> TableEnvironment:
    """Return the MDP `exact.load(name)` as an environment, with Gymnasium's time limit, if any.

    Args:
        name: A toy-text task such as "FrozenLake-v1", or a Garnet such as "garnet:100x5".
    """
    name = tables.resolve_table_name(name)
    if name not in tables.TOY_TEXT:
        return TableEnvironment(tables.load(name), name=name)
    import gymnasium

    # CliffWalking has no time limit. Its slippery variant's optimal policy averages 65 steps.
    episode_length = gymnasium.spec(name).max_episode_steps or 200
    return TableEnvironment(tables.load(name), name=name, episode_length=episode_length)
