"""The connections between `jax.distributed`'s processes."""

from typing import Any

from jax._src import distributed, xla_bridge
from jax._src.lib import _jax


def bind_cpu_collectives(address: str) -> None:
    """Have `jax.distributed`'s CPU collectives listen on `address`, and not on the host's name."""

    def make_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
