"""The kind of device that programs are traced for."""

import jax


def get_platform() -> str:
    """Return "cpu", "gpu" or "tpu": the platform of JAX's default device in this context."""
    device = jax.config.jax_default_device
    return getattr(device, "platform", device) or jax.default_backend()


def has_accelerator() -> bool:
    """Return whether JAX's default device is a GPU or TPU.

    There, time goes to launching kernels and to waiting for the host, so some functions trace an
    equivalent form with fewer, wider operations and no data-dependent control flow.
    """
    return get_platform() != "cpu"
