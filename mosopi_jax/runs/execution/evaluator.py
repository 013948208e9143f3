"""Evaluating a batch of runs. With an accelerator, the host's CPU evaluates during training.

An episode is a chain of a thousand dependent steps, whatever the batch size, so on the accelerator
one evaluation would launch a third as many physics kernels as all of a default run's training.
"""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.extend.backend
import numpy as np

from mosopi_jax.algorithm import Algorithm
from mosopi_jax.envs import Environment
from mosopi_jax.numerics.backend import has_accelerator
from mosopi_jax.numerics.trees import is_key
from mosopi_jax.runs.execution.compilation import compile_async, trace_function
from mosopi_jax.runs.execution.layout import DeviceLayout
from mosopi_jax.training.metrics import Metrics
from mosopi_jax.training.scoring import evaluate
from mosopi_jax.training.state import State

MAX_HOST_EPISODES = 128

EvaluationMetrics = dict[str, np.ndarray]
"""The metrics of one evaluation, with a leading run axis."""


def select_host_env(env: Environment, episode_count: int) -> Environment | None:
    """Return the form of `env` to evaluate on the host, or None to use the training devices."""
    has_cpu = "cpu" in jax.extend.backend.backends()  # JAX_PLATFORMS may leave it out
    is_suitable = has_accelerator() and has_cpu and episode_count <= MAX_HOST_EPISODES
    return env.to_host() if is_suitable else None


def _evaluate(
    layout: DeviceLayout, episode_count: int, env: Environment, algos: Algorithm, states: State
) -> Metrics:
    def evaluate_run(env: Environment, run_args: tuple[Algorithm, State]) -> Metrics:
        algo, state = run_args
        # Training folds in integers below 2^31, so it never derives this key.
        key = jax.random.fold_in(state.key, state.iteration.astype("uint32") + np.uint32(2**31))
        return evaluate(algo, env, state, key, episode_count)

    return layout.map_runs(evaluate_run, replicate_single_run=True)(env, (algos, states))


class Evaluator:
    """The evaluation program of a batch of runs. It starts to compile when it is built.

    Args:
        layout: The devices that the runs train on.
        env: The environment that they train on.
        algos: Their algorithms, placed by `layout`.
        state_types: Shapes, dtypes and shardings of their state.
        episode_count: Episodes per run in an evaluation.
    """

    def __init__(
        self,
        layout: DeviceLayout,
        env: Environment,
        algos: Algorithm,
        state_types: State,
        episode_count: int,
    ) -> None:
        self._training_layout = self._layout = layout
        self._executor = None
        state_types = state_types.select_evaluation_fields()
        device_context: Any = contextlib.nullcontext()
        if host_env := select_host_env(env, episode_count):
            cpu = jax.local_devices(backend="cpu")[0]
            self._layout = DeviceLayout.from_device(layout.run_count, cpu)
            self._executor = ThreadPoolExecutor(1)
            env, algos = host_env, self._move_to_host(algos)
            device_context = jax.default_device(cpu)
            state_types = jax.tree.map(self._get_host_type, state_types)
        self._arguments = env, algos
        with device_context:
            traced = trace_function(
                _evaluate, (self._layout, episode_count), env, algos, state_types
            )
            self.executable = compile_async(traced)

    def _get_host_type(self, leaf: Any) -> jax.ShapeDtypeStruct:
        shape = self._layout.run_count, *leaf.shape[1:]
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=self._layout.get_sharding())

    def _move_to_host[Tree](self, tree: Tree) -> Tree:
        def move_leaf(leaf: jax.Array, host_array: np.ndarray) -> jax.Array:
            array = self._layout.copy_to_devices(host_array)
            return jax.random.wrap_key_data(array) if is_key(leaf) else array

        return jax.tree.map(move_leaf, tree, self._training_layout.copy_to_host(tree))

    def start(self, state: State) -> Future[EvaluationMetrics]:
        """Start to evaluate `state`, which may be donated as soon as this returns."""
        state = state.select_evaluation_fields()
        if self._executor:
            return self._executor.submit(self._compute_metrics, self._move_to_host(state))
        future: Future[EvaluationMetrics] = Future()
        future.set_result(self._compute_metrics(state))
        return future

    def _compute_metrics(self, state: State) -> EvaluationMetrics:
        return self._layout.copy_to_host(self.executable.result()(*self._arguments, state))
