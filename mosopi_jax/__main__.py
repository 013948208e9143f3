from mosopi_jax.cli import run_cli

raise SystemExit(run_cli())
