"""MuJoCo tasks: each is defined once in JAX, and runs on any of three physics engines."""
