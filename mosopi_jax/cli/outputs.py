"""`mosopi plot`, `mosopi render` and `mosopi export`, which write files from run directories."""

import argparse
from typing import Any

import mosopi_jax as mosopi
from mosopi_jax.cli import jax_setup, shared_arguments


def _select_options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the named arguments that are set, so that the others keep the library's defaults."""
    return {name: value for name in names if (value := vars(args)[name]) is not None}


def add_plot_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directories", nargs="+", metavar="DIR", help="run directories, or their parent directories"
    )
    parser.add_argument(
        "--out", required=True, metavar="FILE", help="output file: .png, .pdf or .svg"
    )
    parser.add_argument("--x", metavar="steps|seconds", help="x axis (default: steps)")
    parser.add_argument(
        "--metric", metavar="KEY", help="key of metrics.jsonl (default: eval_return)"
    )
    parser.add_argument(
        "--by",
        type=lambda text: text.split(","),
        metavar="A,B",
        help="columns to group runs by: preset, folder, seed or swept fields"
        " (default: all that differ)",
    )


def run_plot(args: argparse.Namespace) -> None:
    mosopi.plot(args.directories, args.out, **_select_options(args, "x", "metric", "by"))
    print(f"Wrote {args.out}")


def _add_policy_arguments(parser: argparse.ArgumentParser, suffixes: str) -> None:
    shared_arguments.add_directory_argument(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help=f"output file: {suffixes}")
    parser.add_argument("--run", metavar="N", help="run index in a sweep (default: 0)")
    shared_arguments.add_best_argument(parser)
    shared_arguments.add_trust_argument(parser)


def add_render_arguments(parser: argparse.ArgumentParser) -> None:
    _add_policy_arguments(parser, ".mp4 or .gif")
    shared_arguments.add_env_argument(parser)
    parser.add_argument("--seed", metavar="S", help="episode seed (default: 0)")
    parser.add_argument("--seconds", metavar="X", help="maximum duration (default: 10)")
    parser.add_argument(
        "--size", metavar="WxH", help="resolution in pixels (default: 480x368, or Gymnasium's)"
    )
    parser.add_argument(
        "--camera",
        metavar="NAME",
        help="name or index of a camera of the model, or follow (default: one that keeps the robot"
        " in view)",
    )


def run_render(args: argparse.Namespace) -> None:
    from mosopi_jax.runs.progress import format_number

    jax_setup.enable_compilation_cache()
    options = _select_options(
        args, "run", "best", "seed", "seconds", "size", "camera", "env", "env_args", "trust_code"
    )
    episode_return = mosopi.render(args.directory, args.out, **options)
    print(f"Wrote {args.out}, with a return of {format_number(episode_return)}")


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_policy_arguments(parser, ".onnx")


def run_export(args: argparse.Namespace) -> None:
    mosopi.export(args.directory, args.out, **_select_options(args, "run", "best", "trust_code"))
    print(f"Wrote {args.out}")
