"""`mosopi resume`: continue a run from its latest checkpoint."""

import argparse

from mosopi_jax.cli import jax_setup, shared_arguments
from mosopi_jax.cli.train import report_outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared_arguments.add_directory_argument(parser)
    parser.add_argument(
        "--steps", metavar="N", help="total environment steps per run, including completed ones"
    )
    shared_arguments.add_env_argument(parser)
    shared_arguments.add_training_arguments(parser)


def run_resume(args: argparse.Namespace) -> None:
    from mosopi_jax.runs.storage.directory import RunDirectory
    from mosopi_jax.runs.sweep import resume

    runs, env_name = RunDirectory(args.directory).read_config(
        lambda config: (list(config["runs"]), config["env"])
    )
    jax_setup.configure_jax(len(runs), str(args.env or env_name), args.distributed)
    result = resume(
        args.directory,
        steps=args.steps,
        env=args.env,
        env_args=args.env_args,
        trust_code=args.trust_code,
        tensorboard=args.tensorboard,
        memory_gb=args.memory_gb,
        started=args.start_time,
    )
    report_outcome(result)
