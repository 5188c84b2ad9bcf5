"""`tierd bench` measures each path through tierd beside the speed of the hardware under it."""

import importlib
from typing import Any, NamedTuple

import click

from tierd.cli import arguments, output
from tierd.cli.measure.harness import HEADER, Setup
from tierd.cli.parsing import JSON, command, offer, parsed
from tierd.core.errors import StartError
from tierd.core.units import parse_size

_STEP = 64 << 20


class _Group(NamedTuple):
    """A function in tierd.cli.measure that yields rows, and the packages that it needs."""

    module: str
    function: str
    needs: tuple[str, ...] = ()


_GROUPS = {
    "cpu": {
        "ram": _Group("cpu", "ram"),
        "disk": _Group("cpu", "disk"),
        "memory": _Group("cpu", "memory"),
        "paged": _Group("cpu", "paged", ("torch",)),
        "model": _Group("first_token", "on_cpu", ("transformers",)),
    },
    "cuda": {
        "paged": _Group("gpu", "paged"),
        "matmul": _Group("gpu", "beside_matmul"),
        "model": _Group("first_token", "on_gpu", ("transformers",)),
    },
}
_KNOWN = "; ".join(f"{device}: {', '.join(groups)}" for device, groups in _GROUPS.items())


@command(*arguments.MODEL_OPTIONS, JSON)
@click.option(
    "--size", type=parsed(parse_size, "size"), help="of the data (default: 1Gi; cuda: 4Gi)"
)
@click.option(
    "--only",
    multiple=True,
    metavar="GROUP",
    shell_complete=offer(_GROUPS["cpu"] | _GROUPS["cuda"]),
    help=f"may repeat ({_KNOWN})",
)
def bench(
    device: str, size: int | None, only: tuple[str, ...], as_json: bool, **setup: Any
) -> None:
    groups = _GROUPS[device]
    if unknown := set(only) - set(groups):
        choices = ", ".join(groups)
        raise StartError(f"--only {unknown.pop()}: with this device, choose from {choices}")
    if size is None:
        size = (4 if device == "cuda" else 1) << 30
    if not size or size % _STEP:
        raise StartError("--size must be a multiple of 64Mi")
    if device == "cuda":
        arguments.require("cuda", "torch")
    if not as_json:
        print(HEADER)
    rows, left_out = [], []
    for name in only or groups:
        module, function, needs = groups[name]
        try:
            arguments.require(device, *needs)
        except StartError as error:
            if only:
                raise
            left_out.append(f"{name} was not measured: {error}")
            continue
        measure = getattr(importlib.import_module(f"tierd.cli.measure.{module}"), function)
        for row in measure(Setup(size, **setup)):
            rows.append(row._asdict() | {"met": row.met})
            if not as_json:
                print(row.line(), flush=True)
    summary = f"\nAll bytes checked. Targets missed: {sum(not row['met'] for row in rows)}."
    output.report(as_json, {"rows": rows, "left_out": left_out}, "\n".join([summary, *left_out]))
