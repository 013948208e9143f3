"""Every greedy step with every evaluation."""

import functools
import itertools

import jax
import pytest
from probes import DelayedRewardEnv

import mosopi_jax as mosopi
from mosopi_jax.config.overrides import flatten_overrides, list_subclasses
from mosopi_jax.data import sources
from mosopi_jax.greedy.surrogate import AdvantageBatch, Surrogate
from mosopi_jax.models import normalisation
from mosopi_jax.training import initialisation, learner, loop, rollout
from mosopi_jax.training.initialisation import init
from mosopi_jax.training.loop import step

REPLAY = {"source": mosopi.sources.Replay(capacity=1024, warmup=0, states=256, windows=256)}
V = {"source": "rollout", "critic": "v"}
RESIDUAL = mosopi.networks.Residual(width=16, depth=1, expansion=2, weight_norm=True)
BATCH_NORM = mosopi.networks.MLP((32, 32), batch_norm=True)
FOUR_EPOCHS = {"blocks": 4, "m": 2, "batch_size": 64, "learning_rate": 0.01}


def make_regression_overrides(estimator):
    return {"evaluation": {"estimator": estimator} | FOUR_EPOCHS}


EVALUATIONS = {
    "regressions": REPLAY | make_regression_overrides("one_step"),
    "n_step": REPLAY | make_regression_overrides("n_step"),
    "importance_sampling": REPLAY | make_regression_overrides("importance_sampling"),
    "retrace": REPLAY | make_regression_overrides("retrace"),
    "lstd_q": REPLAY | {"evaluation": "lstd"},
    "gae": V | make_regression_overrides("td_lambda"),
    "monte_carlo": V | make_regression_overrides("monte_carlo"),
    "lstd_lambda": V | {"evaluation": "lstd", "evaluation.estimator": "td_lambda"},
    "v_retrace": V | make_regression_overrides("retrace"),
    "q_lambda": {"source": "rollout"} | make_regression_overrides("td_lambda"),
    "categorical_polyak_twins": REPLAY
    | make_regression_overrides("one_step")
    | {"critic.loss": "categorical", "critic.ensemble": 2, "evaluation.target_rate": 0.5},
    "residual_c51": REPLAY
    | make_regression_overrides("n_step")
    | {"critic.loss": "c51", "critic.ensemble": 2, "evaluation.max_grad_norm": 1.0}
    | {"critic.network": RESIDUAL, "policy.network": RESIDUAL},
    "batch_norm": REPLAY
    | make_regression_overrides("one_step")
    | {"critic.network": BATCH_NORM, "policy.network": BATCH_NORM, "critic.ensemble": 2},
    "hl_gauss_rmsprop": V
    | make_regression_overrides("td_lambda")
    | {"critic.loss": "hl_gauss", "evaluation.optimiser": "rmsprop"},
}
QUICK_EVALUATIONS = ("regressions", "retrace", "lstd_q", "gae")
ADAM = {"batch_size": 64, "learning_rate": 0.01}
GREEDY = {
    "clip": ADAM,
    "entropy": ADAM,
    "gradient": {"learning_rate": 0.03},
    "hard": {},
    "hard/classify": ADAM | {"classify": True},
    "kl_penalty": ADAM,
    "kronecker": {"kl": 0.02},
    "mixture": ADAM,
    "mixture/safe": ADAM | {"safe": True},
    "trust_region": {"kl": 0.02},
}


def is_invalid_pairing(greedy, evaluation, actions):
    has_q = EVALUATIONS[evaluation].get("critic") != "v"
    if greedy.startswith("hard"):
        return not has_q or actions != "discrete"
    return actions == "pathwise" and not has_q


def list_cases():
    for actions in ("discrete", "sampled", "pathwise"):
        for greedy, evaluation in itertools.product(GREEDY, EVALUATIONS):
            is_quick = actions == "discrete" or (actions, evaluation) == ("sampled", "regressions")
            is_quick &= evaluation in QUICK_EVALUATIONS
            marks = (
                []
                if is_quick or is_invalid_pairing(greedy, evaluation, actions)
                else [pytest.mark.slow]
            )
            if (greedy, evaluation, actions) == ("mixture/safe", "residual_c51", "pathwise"):
                reason = "with a residual critic, the safe rate needs over twice these iterations"
                marks.append(pytest.mark.xfail(reason=reason, raises=pytest.fail.Exception))
            yield pytest.param(greedy, evaluation, actions, marks=marks)


cached_jit = functools.cache(jax.jit)


def run_cond_eagerly(condition, true_branch, false_branch, cond=jax.lax.cond):
    if isinstance(condition, jax.core.Tracer):
        return cond(condition, true_branch, false_branch)
    return true_branch() if condition else false_branch()


def jit_components_separately(monkeypatch, algo):
    """Run the step itself uncompiled, so that N x M pairings take N + M compilations."""
    for owner, name in [
        (sources.Replay, "add"),
        (normalisation.ReturnStatistics, "update_statistics"),
        (normalisation.ObservationNormaliser, "update_statistics"),
        (Surrogate, "standardise_advantages"),
        (Surrogate, "policy"),
        (Surrogate, "kl"),
        (learner, "compute_bellman_residuals"),
        (type(algo.greedy), "diagnostics"),
        (type(algo.greedy), "improve"),
        (type(algo.evaluation), "evaluate"),
        (type(algo.evaluation.estimator), "targets"),
    ]:
        monkeypatch.setattr(owner, name, cached_jit(getattr(owner, name)))
    monkeypatch.setattr(loop, "run_iteration", loop.run_iteration.__wrapped__)
    monkeypatch.setattr(loop, "update_learner", learner.update_learner.__wrapped__)
    monkeypatch.setattr(learner, "update_learner", loop.update_learner)
    monkeypatch.setattr(loop, "_get_zero_metrics", lambda *_: {})  # no warm-up takes them
    monkeypatch.setattr(jax.lax, "cond", run_cond_eagerly)
    # These two read only the fields below, so all pairings can share their compilations.
    rollout_algo = mosopi.Algorithm(
        exploration=algo.exploration, num_envs=algo.num_envs, rollout_length=algo.rollout_length
    )
    for owner, function in [
        (loop, rollout.collect_rollout),
        (initialisation, rollout.collect_rollout),
        (initialisation, rollout.init_rollout_state),
    ]:
        monkeypatch.setattr(
            owner,
            function.__name__,
            lambda _, *args, f=function: cached_jit(f)(rollout_algo, *args),
        )
    from_q_values = cached_jit(AdvantageBatch.from_q_values, static_argnums=3)
    monkeypatch.setattr(AdvantageBatch, "from_q_values", from_q_values)
    monkeypatch.setattr(AdvantageBatch, "from_returns", cached_jit(AdvantageBatch.from_returns))


def test_pairings_cover_every_greedy_step_and_estimator():
    greedy_names = {name.split("/")[0] for name in GREEDY} | {
        "distillation"
    }  # it has its own tests
    assert greedy_names == set(list_subclasses(mosopi.greedy.Greedy))
    estimator_names = {
        flatten_overrides(overrides_of_case).get("evaluation.estimator")
        for overrides_of_case in EVALUATIONS.values()
    }
    assert estimator_names >= set(list_subclasses(mosopi.evaluation.Estimator))


@pytest.mark.parametrize(("greedy", "evaluation", "actions"), list(list_cases()))
def test_pairing_learns_or_is_rejected(greedy, evaluation, actions, monkeypatch):
    overrides = {
        "greedy": {"kind": greedy.split("/")[0], "pathwise": actions == "pathwise"}
        | GREEDY[greedy],
        "policy": "categorical" if actions == "discrete" else "tanh_gaussian",
        "policy.network": mosopi.networks.MLP((8,)),
        "critic.network": mosopi.networks.MLP((32,)),
        "exploration": mosopi.exploration.EpsilonGreedy(epsilon=0.1),
        "temperature.initial": 0.01,
        "gamma": 0.5,
        "final_pace": 1,
    } | EVALUATIONS[evaluation]
    # A held discrete action ignores the state, which would cap the training return.
    if evaluation == "residual_c51" and actions != "discrete":
        overrides["exploration"] = "repeated"
    if is_invalid_pairing(greedy, evaluation, actions):
        with pytest.raises(mosopi.InputError, match=r"needs (a Q critic|discrete actions)"):
            mosopi.configure(mosopi.Algorithm(), overrides)
        return
    algo, env = (
        mosopi.configure(mosopi.Algorithm(), overrides),
        DelayedRewardEnv(actions == "discrete"),
    )
    jit_components_separately(monkeypatch, algo)
    state = init.__wrapped__(algo, env, jax.random.key(0), 10 * 256)
    for _ in range(80):
        state, metrics = step.__wrapped__(algo, env, state)
        # A random policy returns 0.5, with a standard error of 0.045.
        if metrics["return_sum"] / metrics["episodes"] > 0.85:
            return
    pytest.fail(f"the return is {metrics['return_sum'] / metrics['episodes']}")
