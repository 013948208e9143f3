"""The hyperparameter names of Stable-Baselines3, Brax and CleanRL, and their equivalents here.

They are used in error messages only, never as aliases. `docs/hyperparameters.md` has the same
table. This module must not import JAX.
"""

import dataclasses
import re

from mosopi_jax.errors import find_name


@dataclasses.dataclass(frozen=True)
class Equivalent:
    """One hyperparameter's names in each library. Spaces separate several names.

    Attributes:
        flags: The flags of `mosopi train`; empty if there is no equivalent.
        sb3: The names in Stable-Baselines3's PPO, SAC and DQN.
        brax: The names in Brax's PPO and SAC.
        cleanrl: The names in CleanRL's PPO, SAC and DQN.
        informal: Other common names.
        requires: The flags that select the components which have these fields.
        note: The difference in meaning.
    """

    flags: str = ""
    sb3: str = ""
    brax: str = ""
    cleanrl: str = ""
    informal: str = ""
    requires: str = ""
    note: str = ""

    @property
    def third_party_names(self) -> list[str]:
        return f"{self.sb3} {self.brax} {self.cleanrl} {self.informal}".split()

    @property
    def paths(self) -> list[str]:
        return convert_flags_to_paths(self.flags).split()

    def format_advice(self) -> str:
        """Return one line that names the flags, the required components and the difference."""
        flags = " and ".join(self.flags.split())
        advice = f"use {flags}" if flags else "it has no equivalent"
        if self.requires:
            advice += f" (needs {self.requires})"
        return f"{advice}. {self.note}" if self.note else advice


def convert_flags_to_paths(text: str) -> str:
    """Respell each flag in `text` as a path: `--greedy.batch-size` as `greedy.batch_size`."""
    return re.sub(r"--([\w.-]+)", lambda match: match[1].replace("-", "_"), text)


def find_equivalent(path: str) -> Equivalent | None:
    """Return the entry for a third-party name, or None if `path` has none or is its equivalent.

    Args:
        path: A name in any spelling, such as `Clip-Range`, or a path that contains one, such as
            `greedy.lr`.
    """
    for name in reversed(path.split(".")):
        for equivalent in EQUIVALENTS:
            if find_name(name, equivalent.third_party_names):
                return None if find_name(path, equivalent.paths) else equivalent
    return None


EQUIVALENTS = (
    # The run
    Equivalent("--env", sb3="env", brax="environment", cleanrl="env_id"),
    Equivalent(
        "--steps",
        sb3="total_timesteps",
        brax="num_timesteps",
        cleanrl="total_timesteps",
        note="In Python it is an argument of `train` and `sweep`, not a field.",
    ),
    Equivalent("--seed", sb3="seed", brax="seed", cleanrl="seed"),
    Equivalent("--episode-length", brax="episode_length"),
    Equivalent("--gamma", sb3="gamma", brax="discounting", cleanrl="gamma", informal="discount"),
    Equivalent("--num-envs", sb3="n_envs", brax="num_envs", cleanrl="num_envs"),
    Equivalent(
        "--rollout-length",
        sb3="n_steps train_freq",
        brax="unroll_length",
        cleanrl="num_steps train_frequency",
        note="In Stable-Baselines3's SAC and DQN, `n_steps` is `--evaluation.estimator.n` instead,"
        " with `--evaluation.estimator n_step`.",
    ),
    # Optimisation
    Equivalent(
        "--greedy.learning-rate --evaluation.learning-rate",
        sb3="learning_rate",
        brax="learning_rate",
        cleanrl="learning_rate",
        informal="lr",
        note="The policy and the critic each have their own. Trust-region steps take `--greedy.kl`"
        " instead of the first, and `dqn` uses only the second.",
    ),
    Equivalent("--greedy.learning-rate", cleanrl="policy_lr", informal="actor_lr"),
    Equivalent("--evaluation.learning-rate", cleanrl="q_lr", informal="critic_lr"),
    Equivalent(
        "--final-pace",
        brax="learning_rate_schedule",
        cleanrl="anneal_lr",
        note="Learning rates decay along `--schedule` to this fraction; 1 keeps them constant.",
    ),
    Equivalent(
        "--greedy.batch-size --evaluation.batch-size",
        sb3="batch_size",
        brax="batch_size",
        cleanrl="batch_size minibatch_size",
        note="Transitions per minibatch. Brax's PPO counts sequences, so multiply its value by"
        " `unroll_length`. In CleanRL's PPO, `batch_size` is the entire rollout.",
    ),
    Equivalent(
        "--greedy.batch-size --evaluation.batch-size",
        brax="num_minibatches",
        cleanrl="num_minibatches",
        note="A size, not a count: `--num-envs` x `--rollout-length` / `num_minibatches`.",
    ),
    Equivalent(
        "--greedy.epochs --evaluation.blocks",
        sb3="n_epochs",
        brax="num_updates_per_batch",
        cleanrl="update_epochs",
        note="Epochs per iteration of the policy and of the critic.",
    ),
    Equivalent(
        "--greedy.epochs --evaluation.blocks",
        sb3="gradient_steps",
        brax="grad_updates_per_step",
        cleanrl="policy_frequency",
        note="Epochs per iteration of the policy and of the critic, over `--source.states` and"
        " `--source.windows` samples. In `sac` an epoch is one gradient step.",
    ),
    Equivalent(
        "--greedy.max-grad-norm --evaluation.max-grad-norm",
        sb3="max_grad_norm",
        brax="max_grad_norm",
        cleanrl="max_grad_norm",
        note="The policy and the critic are clipped separately.",
    ),
    # PPO
    Equivalent(
        "--evaluation.estimator.lam",
        sb3="gae_lambda",
        brax="gae_lambda",
        cleanrl="gae_lambda",
        requires="--evaluation.estimator td_lambda --source rollout",
    ),
    Equivalent(
        "--greedy.epsilon",
        sb3="clip_range",
        brax="clipping_epsilon",
        cleanrl="clip_coef",
        informal="clip_eps",
        requires="--greedy clip",
    ),
    Equivalent(
        "--greedy.standardise",
        sb3="normalize_advantage",
        brax="normalize_advantage",
        cleanrl="norm_adv",
        note="The statistics are those of the iteration's batch, not of each minibatch.",
    ),
    Equivalent(
        "--greedy.kl",
        sb3="target_kl",
        brax="desired_kl",
        cleanrl="target_kl",
        requires="--greedy kl_penalty",
        note="It adapts a penalty coefficient, or bounds the step of `--greedy trust_region`. It"
        " neither stops epochs early nor adapts the learning rate.",
    ),
    Equivalent(
        sb3="vf_coef",
        brax="vf_loss_coefficient",
        cleanrl="vf_coef",
        note="The critic has its own network and optimiser; see `--evaluation.learning-rate`.",
    ),
    Equivalent(
        sb3="clip_range_vf",
        brax="clipping_epsilon_value",
        cleanrl="clip_vloss",
        note="The critic's loss is not clipped.",
    ),
    # Entropy
    Equivalent(
        "--temperature.initial",
        sb3="ent_coef",
        brax="entropy_cost",
        cleanrl="ent_coef alpha",
        note="It is in normalised reward units, and enters the critic's targets as in SAC. It is"
        " constant if `--temperature.rate` is 0, and tuned otherwise.",
    ),
    Equivalent(
        "--temperature.rate",
        cleanrl="autotune",
        note="The step size of the log temperature; 0 disables tuning.",
    ),
    Equivalent("--temperature.target", sb3="target_entropy"),
    # Replay and target networks
    Equivalent(
        "--source.capacity",
        sb3="buffer_size",
        brax="max_replay_size",
        cleanrl="buffer_size",
        requires="--source replay",
    ),
    Equivalent(
        "--source.warmup",
        sb3="learning_starts",
        brax="min_replay_size",
        cleanrl="learning_starts",
        requires="--source replay",
        note="Its actions are uniformly random, and it lasts at most a quarter of the run.",
    ),
    Equivalent(
        "--evaluation.target-rate",
        sb3="tau",
        brax="tau",
        cleanrl="tau",
        note="It applies `--evaluation.m` times per iteration, which in `sac` is every gradient"
        " step.",
    ),
    Equivalent(
        "--evaluation.m",
        sb3="target_update_interval",
        cleanrl="target_network_frequency",
        note="A count, not an interval: target network updates per iteration.",
    ),
    # Exploration
    Equivalent(
        "--exploration.epsilon",
        sb3="exploration_final_eps",
        cleanrl="end_e",
        requires="--exploration epsilon_greedy",
    ),
    Equivalent(
        "--exploration.anneal",
        sb3="exploration_fraction",
        cleanrl="exploration_fraction",
        requires="--exploration epsilon_greedy",
    ),
    Equivalent(sb3="exploration_initial_eps", cleanrl="start_e", note="Epsilon starts at 1."),
    Equivalent(
        sb3="action_noise use_sde sde_sample_freq",
        note="For temporally correlated noise, see `--exploration correlated`.",
    ),
    # Normalisation
    Equivalent("--normalisation.observations", sb3="norm_obs", brax="normalize_observations"),
    Equivalent(
        "--normalisation.rewards --normalisation.return-size",
        sb3="norm_reward",
        brax="reward_scaling",
        note="There is no constant multiplier: rewards are scaled by running statistics, so that"
        " returns have this magnitude.",
    ),
    # Networks
    Equivalent("--policy.network --critic.network", sb3="policy_kwargs", brax="network_factory"),
    Equivalent(
        "--policy.network.hidden --critic.network.hidden", sb3="net_arch", brax="hidden_layer_sizes"
    ),
    Equivalent("--policy.network.hidden", brax="policy_hidden_layer_sizes"),
    Equivalent("--critic.network.hidden", brax="value_hidden_layer_sizes"),
    Equivalent(
        "--policy.network.activation --critic.network.activation",
        sb3="activation_fn",
        brax="activation",
        requires="--policy.network mlp --critic.network mlp",
    ),
    Equivalent(
        "--policy.network.normalise --critic.network.normalise",
        brax="policy_network_layer_norm q_network_layer_norm",
        note="RMS normalisation, not layer normalisation.",
    ),
    Equivalent("--critic.ensemble", sb3="n_critics"),
    Equivalent(
        "--critic.loss",
        brax="use_distributional_critic",
        note="`categorical` is a cross-entropy over bins, not quantile regression.",
    ),
    Equivalent("--policy", brax="distribution_type", note="`gaussian` or `tanh_gaussian`."),
    Equivalent("--policy.state-dependent", brax="state_dependent_std"),
    Equivalent(sb3="log_std_init", brax="init_noise_std"),
    # Environments, evaluation and output
    Equivalent(brax="action_repeat"),
    Equivalent(brax="bootstrap_on_timeout", note="A time limit always bootstraps."),
    Equivalent(brax="deterministic_eval", note="Evaluation is always deterministic."),
    Equivalent(
        "--eval-every",
        sb3="eval_freq",
        brax="num_evals",
        note="An interval in steps summed over all environments, not a count.",
    ),
    Equivalent("--eval-episodes", sb3="n_eval_episodes", brax="num_eval_envs"),
    Equivalent("--out", brax="save_checkpoint_path checkpoint_logdir"),
    Equivalent(
        "--init-from",
        brax="restore_checkpoint_path",
        note="To continue a run exactly, use `mosopi resume`.",
    ),
    Equivalent("--tensorboard", sb3="tensorboard_log", note="A switch; the logs go to `--out`."),
    Equivalent("--name", cleanrl="exp_name"),
    Equivalent(sb3="device", cleanrl="cuda", note="JAX selects the device; see `JAX_PLATFORMS`."),
)
