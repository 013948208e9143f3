"""The resolved configuration of a sweep, which `config.json` stores."""

import dataclasses
import importlib.metadata
import itertools
from typing import Any, Self

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.config.overrides import configure, flatten_overrides, serialise_config
from mosopi_jax.config.parsing import parse_bool, parse_int
from mosopi_jax.config.trust import require_trust
from mosopi_jax.envs import Environment, make
from mosopi_jax.envs.arguments import merge_arguments
from mosopi_jax.envs.registry import check_env_args, get_env_import_path, is_same_task
from mosopi_jax.errors import InputError
from mosopi_jax.runs.specification.environment import Spaces, list_env_changes
from mosopi_jax.runs.specification.grid import RunConfig, parse_seed
from mosopi_jax.runs.storage.migrations import FORMAT_VERSION

MAX_EPISODES = 10_000
_LIBRARIES = ("mosopi-jax", "jax", "equinox", "optax", "orbax-checkpoint", "mujoco", "gymnasium")


@dataclasses.dataclass(frozen=True)
class SweepConfig:
    """The arguments of `sweep`, with defaults resolved. Each field is a key of `config.json`."""

    env: str
    """The name for `make`; empty if `make` did not build the environment."""
    env_args: dict[str, Any]
    """The keyword arguments for `make`."""
    engine: str | None
    episode_length: int
    steps: int
    horizon: int
    """The step at which schedules end. Extending a run past it moves it."""
    eval_every: int
    eval_episodes: int
    checkpoint_every: int | None
    tensorboard: bool
    init_from: str | None
    init_run: int | None
    dataset: str | None
    """Where the dataset came from. A resumed run reads the copy in its own directory."""
    dataset_run: int | None
    teacher: str | None
    teacher_run: int | None
    algorithm: Algorithm
    """The algorithm before each run's overrides."""
    runs: list[RunConfig]
    batches: list[list[int]]
    """The indices of the runs that are vmapped, and checkpointed, together."""
    spaces: Spaces
    env_hashes: dict[str, str]
    """From `compute_env_hashes`; empty in a directory that was created in format 1."""

    def get_algorithm(self, run_index: int) -> Algorithm:
        """Return `algorithm` with the overrides of one run."""
        return configure(self.algorithm, self.runs[run_index].overrides)

    def describe_networks(self, run_index: int) -> dict[str, Any]:
        """Return the fields that determine how one run's weights are interpreted, by path."""
        algo = self.get_algorithm(run_index)
        names = ("policy", "critic", "normalisation")
        return flatten_overrides({name: serialise_config(getattr(algo, name)) for name in names})

    def get_batch_index(self, run_index: int) -> tuple[int, int]:
        """Return the index of a run's batch, and the run's index within that batch."""
        for batch_index, run_indices in enumerate(self.batches):
            if run_index in run_indices:
                return batch_index, run_indices.index(run_index)
        raise InputError(
            f"the directory has runs 0 to {len(self.runs) - 1}; there is no run {run_index}"
        )

    def make_environment(
        self,
        replacement: Environment | str | None = None,
        trust_code: bool = False,
        env_args: dict[str, Any] | None = None,
    ) -> Environment:
        """Return the environment of the runs, checked against `spaces` and `env_hashes`.

        Args:
            replacement: An environment, or a name for `make`, to use instead. Its source and its
                action bounds may differ from the stored ones. A name of the same task or function
                keeps the stored arguments.
            trust_code: Consent to import the function that the stored name calls.
            env_args: Arguments for `make` that take precedence over the stored ones.
        """
        if isinstance(replacement, Environment):
            if env_args:
                raise InputError(f"env_args needs the name of an environment; got {replacement!r}")
            return replacement
        stored_arguments = self.env_args if is_same_task(replacement or self.env, self.env) else {}
        arguments = merge_arguments(stored_arguments, check_env_args(env_args or {}))
        if replacement:
            env = make(replacement, episode_length=self.episode_length, **arguments)
            return env.replace_engine(self.engine) if env.engine and self.engine else env
        if not self.env:
            raise InputError(
                "this run's environment was not built by `make`, so it cannot be rebuilt; from"
                " Python, pass it as `env=`"
            )
        require_trust(filter(None, [get_env_import_path(self.env)]), trust_code)
        env = make(self.env, engine=self.engine, episode_length=self.episode_length, **arguments)
        hashes = dict(self.env_hashes)
        if env_args:  # they are expected to change the arrays
            hashes.pop("arrays", None)
        if changes := list_env_changes(env, self.spaces, hashes):
            raise InputError(
                f"{self.env} is not the environment that was trained on: {'; '.join(changes)}."
                " To use it anyway, name it with --env (in Python, env=)"
            )
        return env

    def to_json(self) -> dict[str, Any]:
        """Return the contents of `config.json`, with the format and library versions."""
        return {
            "format_version": FORMAT_VERSION,
            **vars(self),
            "algorithm": serialise_config(self.algorithm),
            "runs": [vars(run) for run in self.runs],
            "spaces": self.spaces.to_json(),
            "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES},
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Parse and validate the contents of `config.json`, which may have been edited."""
        fields = {field.name: data[field.name] for field in dataclasses.fields(cls)}
        fields["algorithm"] = configure(Algorithm(), data["algorithm"])
        fields["env_args"] = check_env_args(data["env_args"])
        fields["spaces"] = Spaces.from_json(data["spaces"])
        for name in ("episode_length", "steps", "horizon", "eval_every"):
            fields[name] = parse_int(data[name], name, at_least=1)
        if (interval := data["checkpoint_every"]) is not None:
            fields["checkpoint_every"] = parse_int(interval, "checkpoint_every", at_least=1)
        fields["eval_episodes"] = parse_episode_count(data["eval_episodes"], "eval_episodes")
        fields["tensorboard"] = parse_bool(data["tensorboard"], "tensorboard")
        runs = [RunConfig(**run) for run in data["runs"]]
        fields["runs"] = [RunConfig(parse_seed(run.seed), dict(run.overrides)) for run in runs]
        batches = data["batches"]
        if not all(batches) or sorted(itertools.chain(*batches)) != list(range(len(runs))):
            raise InputError("batches must contain the index of every run once")
        return cls(**fields)


def parse_episode_count(value: int | str, name: str) -> int:
    """Parse `value` as an integer from 1 to `MAX_EPISODES`. Errors call it `name`."""
    if (episode_count := parse_int(value, name, at_least=1)) > MAX_EPISODES:
        raise InputError(f"{name} must be at most {MAX_EPISODES:,}; got {value}")
    return episode_count
