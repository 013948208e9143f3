"""A batch of runs that train together in one compiled program."""

import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import layout as xla_layout
from jaxtyping import Array, Bool

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.data.dataset import Dataset
from mosopi_jax.envs import Environment
from mosopi_jax.envs.impure import ImpureEnvironment
from mosopi_jax.envs.vector import VectorEnvironment
from mosopi_jax.models.inference import Policy
from mosopi_jax.numerics.trees import is_finite, is_key
from mosopi_jax.runs.execution import snapshots
from mosopi_jax.runs.execution.compilation import compile_async, trace_function
from mosopi_jax.runs.execution.evaluator import EvaluationMetrics, Evaluator
from mosopi_jax.runs.execution.layout import DeviceLayout, stack_algorithms
from mosopi_jax.spaces import get_normalised_shape
from mosopi_jax.training.initialisation import init
from mosopi_jax.training.loop import run_iteration
from mosopi_jax.training.metrics import MetricSums
from mosopi_jax.training.state import State


class RunBatchState(eqx.Module):
    """The carry of the training program, and the `state` item of a checkpoint."""

    state: State
    metric_sums: MetricSums
    """Accumulated since the last row of `metrics.jsonl`."""
    diverged: Bool[Array, ""]


def _get_shardings(layout: DeviceLayout, carry: RunBatchState) -> RunBatchState:
    run_shardings = jax.tree.map(lambda _: layout.get_sharding(), carry)
    return dataclasses.replace(run_shardings, state=layout.get_state_shardings(carry.state))


def _constrain_sharding(layout: DeviceLayout, carry: RunBatchState) -> RunBatchState:
    if layout.mesh.size == 1:
        return carry
    return jax.lax.with_sharding_constraint(carry, _get_shardings(layout, carry))


def _constrain_buffer_layout(algo: Algorithm, carry: RunBatchState) -> RunBatchState:
    """With one environment, XLA would copy the replay buffer to reorder its axes of size 1."""

    def constrain_to_row_major(leaf: Array) -> Array:
        return xla_layout.with_layout_constraint(leaf, xla_layout.Layout(tuple(range(leaf.ndim))))

    if algo.num_envs > 1:
        return carry
    buffer = jax.tree.map(constrain_to_row_major, carry.state.replay_buffer)
    return dataclasses.replace(carry, state=dataclasses.replace(carry.state, replay_buffer=buffer))


def _init_runs(
    layout: DeviceLayout,
    shared_args: tuple,
    algos: Algorithm,
    seeds: Array,
    parents: State | None = None,
) -> RunBatchState:
    """The initialisation program."""

    def init_run(shared_args: tuple, run_args: tuple) -> RunBatchState:
        (env, horizon, dataset, teacher), (algo, seed, parent) = shared_args, run_args
        # `steps` is static, so the horizon is set afterwards: every length shares one program.
        state = init(
            algo,
            env,
            jax.random.key(seed),
            steps=1,
            parent=parent,
            dataset=dataset,
            teacher=teacher,
        )
        state = dataclasses.replace(state, horizon=horizon)
        _, metric_shapes = run_iteration.eval_shape(algo, env, state)
        metric_sums: Any = optax.tree.zeros_like(metric_shapes, float)
        return RunBatchState(state, metric_sums, diverged=jnp.array(False))

    carry = layout.map_runs(init_run)(shared_args, (algos, seeds, parents))
    return _constrain_sharding(layout, carry)


def _train_runs(
    layout: DeviceLayout, shared_args: tuple, algos: Algorithm, carry: RunBatchState
) -> RunBatchState:
    """The training program. A run that has diverged is rolled back to its state before the call."""

    def train_run(shared_args: tuple, run_args: tuple[Algorithm, RunBatchState]) -> RunBatchState:
        (env, start_iteration, stop_iteration, horizon), (algo, carry) = shared_args, run_args

        def train_iteration(iteration: Array, loop_carry: tuple) -> tuple[State, MetricSums]:
            state, metric_sums = loop_carry
            # With counters that all runs share, `vmap` does not turn conditionals into selects, nor
            # the replay buffer's contiguous writes into scatters.
            state = dataclasses.replace(state, iteration=iteration, horizon=horizon)
            state, metrics = run_iteration(algo, env, state)
            return state, jax.tree.map(jnp.add, metric_sums, metrics)

        start_state = _constrain_buffer_layout(algo, carry).state
        state, metric_sums = jax.lax.fori_loop(
            start_iteration, stop_iteration, train_iteration, (start_state, carry.metric_sums)
        )
        diverged = carry.diverged | state.has_diverged() | ~is_finite(metric_sums)
        return RunBatchState(state.roll_back(start_state, diverged), metric_sums, diverged)

    train_runs = layout.map_runs(
        train_run, postprocess=functools.partial(_constrain_buffer_layout, algos)
    )
    return _constrain_sharding(layout, train_runs(shared_args, (algos, carry)))


def _step_envs_once(layout: DeviceLayout, env: Environment, states: State) -> Array:
    def step_envs(env: Environment, state: State) -> Array:
        env_count, space = len(state.rollout_state.last_noise), env.action_space
        actions = jnp.zeros((env_count, *get_normalised_shape(space)), space.dtype)
        keys = jnp.broadcast_to(state.key, env_count)
        return VectorEnvironment(env).step(state.rollout_state.envs, actions, keys, None)[1].done

    return layout.map_runs(step_envs)(env, states)


class RunBatch:
    """Holds the state of the runs on the devices, and returns host arrays with a leading run axis.

    Args:
        algos: The algorithm of each run. They may differ only in their pytree leaves.
        seeds: The seed of each run.
        env: The environment.
        horizon: The environment step at which schedules end.
        in_sweep: Whether the sweep has more than one run, in any batch.
        eval_episode_count: Episodes per run in an evaluation; 0 if there will be no evaluation.
        teacher: The policy that the distillation step imitates.
    """

    carry: RunBatchState

    def __init__(
        self,
        algos: Sequence[Algorithm],
        seeds: Sequence[int],
        env: Environment,
        horizon: int,
        in_sweep: bool = False,
        eval_episode_count: int = 0,
        teacher: Policy | None = None,
    ) -> None:
        if isinstance(env, ImpureEnvironment):  # one callback steps all of a run's instances
            self.layout = DeviceLayout.from_device(len(algos), jax.devices()[0])
        else:
            self.layout = DeviceLayout.from_run_count(len(algos), algos[0].num_envs, in_sweep)
        self.env, self._teacher = jax.device_get((env, teacher))
        self.algos = jax.tree.map(self.layout.copy_to_devices, stack_algorithms(algos))
        self.horizon = algos[0].iterations(horizon)
        self.iteration = 0
        self.eval_episode_count = eval_episode_count
        self._steps_per_iteration = algos[0].steps_per_iteration
        self._seeds = self.layout.copy_to_devices(np.array(seeds, "uint32"))
        self._has_warp_kernels = False

    @property
    def step(self) -> int:
        """The number of environment steps that each run has taken."""
        return self.iteration * self._steps_per_iteration

    def init_state(self, parents: State | None = None, dataset: Dataset | None = None) -> None:
        """Initialise the runs, from any stacked `parents` of a warm start and any `dataset`."""
        parents = jax.tree.map(self.layout.copy_to_devices, parents)
        self._train_executable  # noqa: B018  (the longest compilation starts first)
        with self.layout.use_mesh():
            init_executable = compile_async(self._trace_init(parents, dataset))
        self._compile_ahead()
        self._set_carry(init_executable.result()(*self._get_init_arguments(parents, dataset)))

    def train_until(self, stop_iteration: int) -> None:
        """Train in one call of the program, and block until it returns."""
        train_executable, *_ = self._compile_ahead()
        if self.env.engine == "warp" and not self._has_warp_kernels:
            self._compile_warp_kernels()
        arguments = self._get_shared_args(stop_iteration), self.algos, self.carry
        self._set_carry(train_executable.result()(*arguments))
        jax.block_until_ready(self.carry.diverged)
        self.iteration = stop_iteration

    def start_evaluation(self) -> Future[EvaluationMetrics]:
        """Start to evaluate the current policies."""
        return self._evaluator.start(self.carry.state)

    def pop_metric_sums(self) -> tuple[MetricSums, np.ndarray]:
        """Return the metric sums and the mask of diverged runs, and reset the sums to zero."""
        layout, carry = self.layout, self.carry
        metric_sums, diverged = layout.copy_to_host((carry.metric_sums, carry.diverged))
        zeros = jax.tree.map(lambda leaf: layout.copy_to_devices(np.zeros_like(leaf)), metric_sums)
        self.carry = dataclasses.replace(carry, metric_sums=zeros)
        return metric_sums, diverged

    def get_policies(self) -> Policy:
        """Return the current policies."""
        return self.layout.copy_to_host(self.carry.state.policy)

    def take_snapshot(self) -> RunBatchState:
        """Return the full state, with PRNG keys as raw data. Read its images before training on."""
        return snapshots.take_snapshot(self.layout, self.carry)

    def get_snapshot_shapes(self) -> RunBatchState:
        """Return the shapes and dtypes of a snapshot, without initialising or compiling."""

        def get_host_shape(leaf: Any) -> jax.ShapeDtypeStruct:
            leaf = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
            return jax.ShapeDtypeStruct((self.layout.run_count, *leaf.shape[1:]), leaf.dtype)

        return jax.tree.map(get_host_shape, self._carry_types)

    def restore(self, snapshot: RunBatchState) -> None:
        """Set the state to `snapshot`, which may have been taken on other devices."""
        self._set_carry(snapshots.restore_snapshot(self.layout, snapshot, self._carry_types))
        self.iteration = int(snapshot.state.iteration[0])

    def _set_carry(self, carry: RunBatchState) -> None:
        self.carry = jax.device_put(carry, _get_shardings(self.layout, carry))

    def _get_init_arguments(self, parents: State | None, dataset: Dataset | None) -> tuple:
        horizon = np.array(self.horizon, jax.dtypes.canonicalize_dtype(int))
        return (self.env, horizon, dataset, self._teacher), self.algos, self._seeds, parents

    def _trace_init(self, parents: State | None = None, dataset: Dataset | None = None) -> Any:
        with self.layout.use_mesh():
            return trace_function(
                _init_runs, (self.layout,), *self._get_init_arguments(parents, dataset)
            )

    @functools.cached_property
    def _carry_types(self) -> RunBatchState:
        """The shapes, dtypes and shardings of `carry`."""

        def attach_sharding(leaf: Any, sharding: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        carry = self._trace_init().out_info
        return jax.tree.map(attach_sharding, carry, _get_shardings(self.layout, carry))

    def _get_shared_args(self, stop_iteration: int) -> tuple:
        """Return the arguments of the training program that all runs share."""
        dtype = self._carry_types.state.iteration.dtype
        return self.env, *np.array([self.iteration, stop_iteration, self.horizon], dtype)

    @functools.cached_property
    def _train_executable(self) -> Future:
        arguments = self._get_shared_args(0), self.algos, self._carry_types
        with self.layout.use_mesh():
            traced = trace_function(_train_runs, (self.layout,), *arguments, donate_argnums=(2,))
            return compile_async(traced)

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        state_types = self._carry_types.state
        return Evaluator(self.layout, self.env, self.algos, state_types, self.eval_episode_count)

    def _compile_ahead(self) -> list[Future]:
        """Start the training program's compilation and then any evaluation program's, once."""
        if self.eval_episode_count:
            return [self._train_executable, self._evaluator.executable]
        return [self._train_executable]

    def _compile_warp_kernels(self) -> None:
        """Warp compiles in its first step. Take one, and discard it, while XLA is compiling."""
        arguments = self.env, self.carry.state
        with self.layout.use_mesh():
            traced = trace_function(_step_envs_once, (self.layout,), *arguments)
            executable = traced.lower().compile()
        jax.block_until_ready(executable(*arguments))
        self._has_warp_kernels = True
