"""Reading the transitions of `--dataset`."""
