import argparse
import importlib
from typing import NamedTuple

from tierd.cli import arguments, output
from tierd.cli.measure.rows import HEADER
from tierd.cli.model import options
from tierd.core.errors import StartError

_STEP = 64 << 20


class _Group(NamedTuple):
    module: str
    function: str
    needs: tuple[str, ...] = ()


_GROUPS = {
    "cpu": {
        "ram": _Group("ram", "windows"),
        "disk": _Group("disk", "reads"),
        "memory": _Group("memory", "overhead"),
        "paged": _Group("ram", "paged", ("torch",)),
        "model": _Group("first_token", "on_cpu", ("transformers",)),
    },
    "cuda": {
        "paged": _Group("gpu", "paged"),
        "matmul": _Group("gpu", "beside_matmul"),
        "model": _Group("first_token", "on_gpu", ("transformers",)),
    },
}


def configure(parser: argparse.ArgumentParser) -> None:
    options.add(parser)
    parser.add_argument("--size", type=arguments.size, help="of the data (default: 1Gi; cuda: 4Gi)")
    known = "; ".join(f"{device}: {', '.join(groups)}" for device, groups in _GROUPS.items())
    parser.add_argument("--only", action="append", metavar="GROUP", help=f"may repeat ({known})")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    groups = _GROUPS[args.device]
    if unknown := set(args.only or ()) - set(groups):
        raise StartError(
            f"--only {unknown.pop()}: with this device, choose from {', '.join(groups)}"
        )
    if args.size is None:
        args.size = (4 if args.device == "cuda" else 1) << 30
    if not args.size or args.size % _STEP:
        raise StartError("--size must be a multiple of 64Mi")
    if args.device == "cuda":
        options.require("cuda", "torch")
    if not args.json:
        print(HEADER)
    rows, left_out = [], []
    for name in args.only or groups:
        module, function, needs = groups[name]
        try:
            options.require(args.device, *needs)
        except StartError as error:
            if args.only:
                raise
            left_out.append(f"{name} was not measured: {error}")
            continue
        for row in getattr(importlib.import_module(f"tierd.cli.measure.{module}"), function)(args):
            rows.append(row._asdict() | {"met": row.met})
            if not args.json:
                print(row.line(), flush=True)
    summary = f"\nAll bytes checked. Targets missed: {sum(not row['met'] for row in rows)}."
    output.report(args, {"rows": rows, "left_out": left_out}, "\n".join([summary, *left_out]))
