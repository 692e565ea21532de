"""Every use of Ray's private names. They are why pyproject.toml caps Ray's version."""

from contextlib import AbstractContextManager
from unittest import mock


def without_api_server() -> AbstractContextManager[object]:
    """Around `ray.init`: that server probes cloud metadata addresses even with usage reporting off."""
    return mock.patch("ray._private.node.Node.start_api_server")


def keep_replica_on_loopback() -> None:
    """Serve gives each replica a port on every interface, which takes pickles from anyone."""
    from ray.serve._private import replica

    bind = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")
