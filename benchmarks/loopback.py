"""Two hosts on one machine, which talk over its loopback interface alone."""

import functools
import socket

import jax
from jaxlib import _jax

ADDRESS = "127.0.0.1"


def free_port() -> int:
    with socket.create_server((ADDRESS, 0)) as probe:
        return probe.getsockname()[1]


def join(port: int, index: int) -> None:
    """Become one of the two."""
    # JAX has no public way to keep Gloo on one interface.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=ADDRESS)
    address = f"{ADDRESS}:{port}"
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
