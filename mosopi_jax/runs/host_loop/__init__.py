"""The jobs of the loop on the host, one to a module. `runs.driver` composes them."""
