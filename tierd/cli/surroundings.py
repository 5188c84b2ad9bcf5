"""Drops the variables that were meant for an engine, before any library reads them."""

import os

_NOT_OURS = (
    # prometheus_client would keep the daemon's metrics in the engine's folder, even if it is blank.
    "PROMETHEUS_MULTIPROC_DIR",
    "prometheus_multiproc_dir",
    # Set for libraries with old stubs, it has every message parsed in Python.
    "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION",
)
# Their readers take a blank for a value: gRPC aborts, and botocore looks for a profile named "".
_BLANK_IS_UNSET = ("AWS_", "GRPC_", "SSL_CERT_")


def clean_environment() -> None:
    """Child processes inherit the result."""
    for name, text in list(os.environ.items()):
        if name in _NOT_OURS or (name.startswith(_BLANK_IS_UNSET) and not text.strip()):
            del os.environ[name]
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its errors reach us as exceptions
