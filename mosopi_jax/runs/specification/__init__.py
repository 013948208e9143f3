"""The specification of a sweep: its configuration, grid, environment and import paths."""
