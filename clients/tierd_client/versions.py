"""The engines' plug-in interfaces are experimental, and change between minor releases."""

from importlib.metadata import version

from tierd_client.errors import Unsupported


def require(engine: str, series: str) -> None:
    if not (installed := version(engine)).startswith(f"{series}."):
        raise Unsupported(
            f"this tierd_client works with {engine} {series}.x, but {installed} is installed: "
            f"install {engine} {series}.x, or the tierd release made for {installed}"
        )
