"""The run directory: configuration, metrics, checkpoints and their migrations."""
