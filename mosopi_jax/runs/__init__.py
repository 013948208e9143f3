"""Runs with progress, logs and checkpoints, whatever the algorithm."""
