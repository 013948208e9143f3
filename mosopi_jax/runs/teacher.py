"""`teacher`: loading the policy that a sweep distils."""

from mosopi_jax.envs import Environment
from mosopi_jax.errors import InputError
from mosopi_jax.models.inference import Policy
from mosopi_jax.runs.specification.config import SweepConfig
from mosopi_jax.runs.storage.policies import load_policy
from mosopi_jax.training.teacher import check_teacher


def load_teacher(config: SweepConfig, env: Environment, trust_code: bool) -> Policy | None:
    """Return the sweep's teacher, if any, checked against every run.

    A resumed run takes only the structure from it: the weights are in its own checkpoint.
    """
    teacher = None
    if config.teacher:
        try:
            teacher = load_policy(config.teacher, config.teacher_run or 0, trust_code=trust_code)
        except InputError as error:
            raise InputError(f"cannot load the teacher: {error}") from None
    for run_indices in config.batches:
        check_teacher(config.get_algorithm(run_indices[0]), env, teacher)
    return teacher
