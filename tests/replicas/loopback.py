"""Each replica of Ray Serve opens a port on all interfaces, and no setting changes that."""


def keep():
    """Run as each of Ray's workers starts, it moves that port to loopback."""
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server
    tls_utils.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )
