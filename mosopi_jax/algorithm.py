"""An algorithm is a value: one choice of each component. It is also the complete configuration."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Scalar

from mosopi_jax.data.exploration import Exploration, OnPolicy
from mosopi_jax.data.sources import DataSource, Replay
from mosopi_jax.envs.protocol import Environment
from mosopi_jax.envs.validation import check_action_mask
from mosopi_jax.errors import InputError
from mosopi_jax.evaluation import Evaluation, Regression
from mosopi_jax.greedy import Clip, Greedy
from mosopi_jax.models.critics import Critic, Q
from mosopi_jax.models.normalisation import Normalisation, ReturnStatistics
from mosopi_jax.models.policies import PolicyConfig, TanhGaussian
from mosopi_jax.optimisation.schedules import Schedule, schedule_field
from mosopi_jax.optimisation.temperature import Temperature
from mosopi_jax.part import Part, component_field, fraction_field, number, option, size
from mosopi_jax.spaces import (
    ACTION_MASK_KEY,
    ActionSpace,
    Box,
    MultiDiscrete,
    ObservationSpace,
)


class Algorithm(Part):
    """The components and hyperparameters of a run. A preset returns one; `configure` edits one.

    Floats are pytree leaves, so `vmap` maps over them; sizes, flags and names are static.

    Args:
        greedy: The softened greedy step, which improves the policy.
        evaluation: The partial evaluation, which updates the critic.
        critic: The critic's type, network and loss.
        policy: The policy's distribution and network.
        source: A replay buffer, or the last rollout.
        exploration: How the behaviour policy differs from the policy.
        temperature: The entropy coefficient, and its tuning.
        normalisation: Normalisation of observations and rewards.
        gamma: Discount factor.
        num_envs: Number of parallel environments.
        rollout_length: Steps per environment per iteration.
        stagger: Whether to truncate the first episodes at evenly spaced lengths.
        final_pace: Final fraction of learning rates and KL bounds.
        precision: Matmul precision of the networks.
        name: Label in plots and tables.
        schedule: "cosine", "linear", or a function from progress in [0, 1] to a factor, which is
            rescaled so that 0 means `final_pace`.
        initial_time_limit: The time limit of the first training episodes, in steps; 0 for the
            environment's own. It grows tenfold over the first half of the run, and then ends.
        mask_actions: Whether to obey the observation's `action_mask`; if not, it is only an input.
        sequence_length: With a recurrent network, the steps that gradients flow back through.
        burn_in: With a recurrent network, the replayed steps that only recompute a stored state.
    """

    greedy: Greedy = component_field(Clip(), "Policy improvement: the softened greedy step.")
    evaluation: Evaluation = component_field(
        Regression(), "Policy evaluation: how the critic is updated."
    )
    critic: Critic = component_field(Q(), "Critic: action values (q) or state values (v).")
    policy: PolicyConfig = component_field(TanhGaussian(), "Policy distribution.")
    source: DataSource = component_field(
        Replay(), "Data source: a replay buffer, or the last rollout."
    )
    exploration: Exploration = component_field(OnPolicy(), "Exploration of the behaviour policy.")
    temperature: Temperature = component_field(
        Temperature(), "Entropy coefficient (alpha), and its tuning."
    )
    normalisation: Normalisation = component_field(
        Normalisation(), "Normalisation of observations and rewards."
    )
    gamma: float = number(0.99, "Discount factor.", at_least=0, below=1)
    num_envs: int = size(16, "Number of parallel environments.")
    rollout_length: int = size(16, "Rollout length: steps per environment per iteration.")
    stagger: bool = option(
        False, "Staggered resets: truncate the first episodes at evenly spaced lengths."
    )
    final_pace: float = fraction_field(
        0.1, "Learning-rate decay: the final fraction of learning rates and KL bounds."
    )
    precision: str = option(
        "highest",
        "Matmul precision of the networks; default is TF32 on a GPU and bfloat16 on a TPU.",
        ("highest", "high", "default"),
    )
    name: str = option("", "Label in plots and tables.")
    schedule: Schedule = schedule_field()
    initial_time_limit: int = size(
        0, "Time limit of the first training episodes, which then grows; 0 disables it.", 0
    )
    mask_actions: bool = option(True, "Obey the `action_mask` of a dictionary observation.")
    sequence_length: int = size(16, "Recurrent networks: steps of backpropagation through time.")
    burn_in: int = size(8, "Recurrent networks: replayed steps that precede a sequence.", 0)

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy or the critic has a hidden state."""
        return self.policy.network.recurrent or self.critic.network.recurrent

    @property
    def unroll_length(self) -> int:
        """The steps of a training sequence: `sequence_length`, or a rollout that is shorter."""
        if self.source.on_policy:
            return min(self.sequence_length, self.rollout_length)
        return self.sequence_length

    @property
    def steps_per_iteration(self) -> int:
        """Environment steps per iteration."""
        return self.num_envs * self.rollout_length

    @property
    def targets_per_epoch(self) -> int:
        """The regression targets that one epoch of the critic trains on."""
        return self.source.windows if isinstance(self.source, Replay) else self.steps_per_iteration

    @property
    def update_to_data_ratio(self) -> float | None:
        """Critic gradient steps per environment step; None if the evaluation takes none."""
        step_count = self.evaluation.count_gradient_steps(self.targets_per_epoch)
        return None if step_count is None else step_count / self.steps_per_iteration

    def compute_reward_scale(self, statistics: ReturnStatistics) -> Scalar:
        """Return the factor from raw rewards to the critic's units, given `statistics`."""
        return self.normalisation.compute_reward_scale(statistics, self.critic.loss.max_abs_value)

    def compute_time_limit(self, progress: Scalar) -> Scalar | None:
        """Return the step count that truncates training episodes at `progress`, if any."""
        if not self.initial_time_limit:
            return None
        return jnp.where(progress < 0.5, self.initial_time_limit * 100**progress, jnp.inf)

    def iterations(self, steps: int) -> int:
        """Return the fewest iterations that take `steps` environment steps."""
        iterations = -(-int(steps) // self.steps_per_iteration)
        if not 0 < iterations < 2**31:
            raise InputError(f"steps must make from 1 to 2^31 - 1 iterations; got {steps:,}")
        return iterations

    def __check_init__(self) -> None:
        super().__check_init__()  # Equinox would run it only after this one
        greedy, has_q, uses_replay = (
            self.greedy,
            self.critic.is_q_function,
            not self.source.on_policy,
        )
        incompatibilities = {
            "a V critic cannot learn from replay: it scores only the actions that were taken, and"
            " those came from older policies; use critic q or source rollout": (
                uses_replay and not has_q
            ),
            "a hard or pathwise greedy step needs a Q critic to compare actions; use critic q": (
                (greedy.needs_all_actions or greedy.pathwise) and not has_q
            ),
            "a pathwise step cannot differentiate through discrete actions; set greedy.pathwise"
            " to false": greedy.pathwise and self.policy.discrete,
            "a hard greedy step takes an argmax, which needs discrete actions": (
                greedy.needs_all_actions and not self.policy.discrete
            ),
            "Monte-Carlo and TD(lambda) returns are those of the policy that acted, so they cannot"
            " come from replay; use evaluation.estimator retrace, or source rollout": (
                self.evaluation.estimator.needs_rollout and uses_replay
            ),
            "LSTD solves a linear system, which a categorical loss does not give; use critic.loss"
            " squared": self.evaluation.needs_linear_loss and not self.critic.loss.linear,
            "distributional Bellman targets need one bootstrap state; use evaluation.estimator"
            " one_step or n_step, or critic.loss hl_gauss": (
                self.critic.loss.needs_distribution
                and not self.evaluation.estimator.gives_distribution
            ),
            "repeated noise has no density given the previous action, so it cannot be importance"
            " weighted; use critic q with evaluation.estimator one_step or n_step": (
                not self.exploration.has_density
                and (not has_q or self.evaluation.estimator.needs_density)
            ),
            "the Kronecker step has factors for dense layers only; use policy.network mlp or"
            " residual": (greedy.needs_dense_layers and not self.policy.network.dense),
            "a policy that is the argmax of Q cannot be recurrent; set greedy.classify": (
                greedy.acts_with_critic and self.is_recurrent
            ),
            "a recurrent network needs a rollout_length that is a multiple of sequence_length"
            f" ({self.sequence_length}); got {self.rollout_length}": (
                self.is_recurrent
                and not uses_replay
                and self.rollout_length % self.unroll_length > 0
            ),
            "a recurrent network needs source.states and source.windows of at least"
            f" sequence_length ({self.sequence_length})": (
                self.is_recurrent
                and isinstance(self.source, Replay)
                and min(self.source.states, self.source.windows) < self.sequence_length
            ),
        }
        if self.steps_per_iteration >= 2**31:
            raise InputError(
                f"num_envs x rollout_length must be below 2^31; got {self.steps_per_iteration:,}"
            )
        for reason, is_violated in incompatibilities.items():
            if is_violated:
                raise InputError(reason)

    def obeys_action_mask(self, observations: ObservationSpace, actions: ActionSpace) -> bool:
        """Return whether a policy for these spaces is restricted by an action mask."""
        has_mask = isinstance(observations, Mapping) and ACTION_MASK_KEY in observations
        return self.mask_actions and has_mask and not isinstance(actions, Box)

    def check_fits(self, env: Environment) -> None:
        """Raise `InputError` unless this algorithm can run on `env`."""
        is_discrete = not isinstance(env.action_space, Box)
        if self.policy.discrete != is_discrete:
            action_type, policy_name = (
                ("discrete", "categorical") if is_discrete else ("continuous", "gaussian")
            )
            raise InputError(
                f"this environment's actions are {action_type}; use a policy such as {policy_name}"
            )
        if self.greedy.needs_all_actions and isinstance(env.action_space, MultiDiscrete):
            raise InputError(
                "a hard greedy step takes an argmax over all actions, which MultiDiscrete does not"
                " enumerate; use another greedy step"
            )
        if is_discrete and self.obeys_action_mask(env.observation_space, env.action_space):
            check_action_mask(env)
        if env.privileged and self.greedy.acts_with_critic and not self.policy.privileged:
            raise InputError(
                "a policy that is the argmax of Q would see the privileged observations; set"
                " greedy.classify"
            )
