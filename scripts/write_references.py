"""Writes docs/settings.md, metrics.md and limits.md from the code. `make docs` runs it."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from prometheus_client.metrics_core import Metric

from tierd.core.units import format_size
from tierd.index import events, node, purges
from tierd.index.fleet import reports
from tierd.runtime import keyring, metrics, secret
from tierd.server import attach, call_socket, callers, http, rpc, service, sockets
from tierd.settings import fields, load, memory, tenants
from tierd.settings.schema import LIVE, SETTINGS
from tierd.store import call, departures, explain, lookup
from tierd.store.migrate import warm
from tierd.tiers.disk import catalog
from tierd.tiers.peer import listener
from tierd.tiers.ram import holds
from tierd.tiers.shared.base import MAX_SAMPLED_GROUPS
from tierd.transfer import ring
from tierd.v1 import wire
from tierd_client._transport import pipeline

DOCS = Path(__file__).resolve().parent.parent / "docs"

SETTINGS_PAGE = """\
# Settings

To configure the daemon, use flags, environment variables or a YAML file:

```sh
TIERD_LOG_LEVEL=debug tierd serve --config tierd.yaml --ram-size 64Gi
```

```yaml
socket: /run/tierd/tierd.sock
ram: {size: 64Gi}
disk: {path: /var/lib/tierd, size: 1Ti}
```

Every setting has all three forms. Flags override variables, which override the file. An unknown key
or flag is an error; an unknown `TIERD_*` variable is a warning. Sizes need a unit (`64Gi`, `64GiB`,
`500GB`), as do durations (`500ms`, `10s`, `2m`).

- A value that is blank or `null` counts as left out. A path or an address may end in a slash.
- An empty file, or an empty `tenants`, means no authentication. The daemon warns, and starts.
- A timeout of zero never means no limit, and the daemon warns of it. With zero, `flush_timeout`,
  `ram.hold` and `shared.lookup_timeout` do not wait at all. The other timeouts take their default
  instead, and any other value for them must be at least 100ms.
- Every command ignores `PROMETHEUS_MULTIPROC_DIR`, `PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION`, the
  variables that Kubernetes sets for a Service, and blank `AWS_*`, `GRPC_*` and `SSL_CERT_*`
  variables. Only the `s3://` backend follows proxy variables.

`make docs` writes this page from `tierd/settings/schema.py`.

## Changing settings

Edit the file. Within about a second the daemon applies the settings that are marked *live* below.
SIGHUP makes it read the file at once. To try a file first, run `tierd serve --check --config FILE`,
which also checks the memory, the token files and the folders, and changes nothing.

- **Bad settings change nothing.** The log and `tierd status` say why, and `tierd_settings_error`
  is 1. If only a new token file is missing, the daemon applies the settings once it is there.
- **A reload never turns authentication off.** It refuses settings that drop the last tenant, and
  a file that has been emptied.
- **Other changes wait for a restart.** The log and `tierd status` name them, and
  `tierd_settings_restart_needed` counts them. The live ones apply all the same.
- A flag or a variable still beats the file, so a setting that is given that way cannot change.
- A lower `ram.pin_percent` refuses new pins. Older ones stay until a restart, or until the tenants
  change.
- Adding or removing a tenant that has blocks here holds up other calls, for about 0.7 s for each
  million blocks.

## All settings

"""

METRICS_PAGE = """\
# Metrics

To read the daemon's metrics, scrape `/metrics` at its `http` address:

```sh
curl http://127.0.0.1:9470/metrics
```

It serves the metrics below, and the usual `process_*` ones. They cover the whole node, and each is
there at zero from the start, even if its feature is off. No label holds a key or a pod. Besides the
values listed, `model` takes the names that clients give, and `tenant` those of configured tenants.

`make docs` writes this page from `tierd/runtime/metrics.py`.

"""

LIMITS_PAGE = """\
# Limits

When the daemon refuses a call at a limit, its error names the limit. Look it up here, and run
`tierd status` to see what the node holds. The [client's page](client.md) explains windows, slots
and namespaces. *Inline* bytes are blocks that travel inside gRPC messages.

`make docs` writes this page from the constants in the code.

For scale, a busy node has eight engines of up to eight ranks each. A prompt of a million tokens is
65,536 blocks of 16 tokens, and such a block of a 70B model takes 5 MiB.
"""

# For each heading: what happens past these limits, and then each one.
LIMITS: dict[str, tuple[str, dict[str, int | str]]] = {
    "One call": (
        "Past these, a call fails at once with `INVALID_ARGUMENT` and changes nothing. The Python\n"
        "client splits calls with too many keys or inline bytes by itself.",
        {
            "Bytes in a key": f"{wire.MIN_KEY_BYTES} to {wire.MAX_KEY_BYTES}",
            "Keys": wire.MAX_KEYS,
            "Namespaces": wire.MAX_NAMESPACES_PER_CALL,
            "Nodes that a lookup names": wire.MAX_NAMED_NODES,
            "A block's size, which must also fit in RAM": format_size(wire.MAX_BLOCK_BYTES),
            "Inline bytes": format_size(wire.MAX_INLINE_BYTES),
            "A message; gRPC answers `RESOURCE_EXHAUSTED`": format_size(wire.MAX_MESSAGE_BYTES),
            "Bytes in a namespace's name": wire.MAX_NAME_BYTES,
            "Bytes in a namespace's traits": wire.MAX_TRAITS_BYTES,
            "Bytes in a tenant, pod, label or request id": wire.MAX_LABEL_BYTES,
            "A window's size": format_size(wire.MAX_WINDOW_BYTES),
            "A message on the attach socket": format_size(wire.MAX_ATTACH_BYTES),
            "A frame on the call socket, whose connection then closes": format_size(
                wire.MAX_FRAME_BYTES
            ),
            "Slots that a client offers at once in one transfer": wire.MAX_WAITING_SLOTS,
        },
    ),
    "The node": (
        "Past these, a call fails at once with `RESOURCE_EXHAUSTED`, and works again when there\n"
        "is room. A limit marked † is split evenly among the configured tenants.",
        {
            "Attached clients": attach.MAX_CONNECTIONS,
            "Windows of one client": callers.MAX_WINDOWS,
            "One client's connections to the call socket; past it, the Python client uses gRPC": (
                call_socket.MAX_CLIENT_CONNECTIONS
            ),
            "Calls at once": service.MAX_CALLS,
            "Calls running with `no_wait`": service.MAX_BACKGROUND_CALLS,
            "Inline bytes in calls whose answer is not yet sent †": format_size(
                rpc.MAX_RUNNING_BYTES
            ),
            "Namespaces, counting those that are pinned or being evicted †": (
                node.MAX_NAMESPACES_AT_ONCE
            ),
            "Pinned bytes": "`ram.pin_percent` of the tenant's share of RAM",
            "Pins †": holds.MAX_PINS,
            "Distinct pairs of a pin's label and its namespace †": holds.MAX_GROUPS,
            "Blocks reported on `gpu`, unless an engine that has more can give some up †": (
                "Half of `index.max_blocks`"
            ),
            "`Watch` streams": events.MAX_WATCHERS,
            "Keys that a `Watch` stream may fall behind by": events.MAX_QUEUED_KEYS,
            "Purges that wait for the shared tier": purges.MAX_PENDING,
            "Purges that wait for the fleet index": purges.MAX_PENDING,
            "Connections from peers; more are closed": listener.MAX_PEER_CONNECTIONS,
            "Batches queued in the Python client, which refuses more": pipeline.MAX_QUEUED_PARTS,
        },
    ),
    "Settings": (
        "Past these, the daemon does not start.",
        {
            "The settings file": format_size(load.MAX_FILE_BYTES),
            "Drives in `disk.path`": fields.MAX_DRIVES,
            "Files in `encryption.old_key_files`": fields.MAX_OLD_KEYS,
            "Bytes in a key's file": keyring.MAX_KEY_FILE_BYTES,
            "Configured tenants": tenants.MAX_TENANTS,
            "Characters in a token": secret._MAX_TOKEN_BYTES,
            "Bytes in the socket's path": sockets.MAX_PATH_BYTES,
        },
    ),
    "Bounds that refuse nothing": (
        "Past these, the daemon evicts, waits or forgets, and keeps serving.",
        {
            "Blocks in the index, unless `index.max_blocks` is set": memory.MAX_BLOCKS,
            "Namespaces kept; the one used longest ago is evicted, unless it has pins †": (
                node.MAX_NAMESPACES
            ),
            "A call's wait before it answers with what it has": f"{call.MAX_WAIT:g} s",
            "gRPC `Put` messages that arrive at once; more wait": rpc.MAX_UPLOADS,
            "A stall of those messages, before waiting ones start": f"{rpc.STALL_SECONDS:g} s",
            "Time that each of these then has to arrive, before it is refused": (
                f"{rpc.HURRIED_SECONDS:g} s"
            ),
            "A transfer's wait for a slot, before it pauses": f"{ring.MAX_IDLE_SECONDS:g} s",
            "Call socket connections that have not yet named their client; the oldest is closed": (
                call_socket.MAX_UNOPENED
            ),
            "Holders that `Locate` lists, best first": lookup.MAX_HOLDERS,
            "Evicted blocks that `Explain` remembers †": departures.MAX_DEPARTURES,
            "Emptied namespaces that it remembers †": departures.MAX_DEPARTED_NAMESPACES,
            "Other tenants that it asks about": explain.MAX_OTHER_TENANTS,
            "Namespaces that a node lists in the fleet index †": reports.MAX_PUBLISHED_NAMESPACES,
            "A tenant's namespaces that a listing of the shared tier finds": MAX_SAMPLED_GROUPS,
            "Peers that a warm asks": warm.MAX_SOURCES,
            "Purges that a drive remembers": catalog.MAX_PURGES,
            "Pod names remembered as blocks' owners": node.MAX_PODS,
            "Models with their own label in the metrics": metrics.MAX_MODELS,
            "HTTP requests at once; more wait": http._MAX_CONNECTIONS,
        },
    ),
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped)


def metric_row(family: Metric) -> tuple[str, ...]:
    labels: dict[str, dict[str, None]] = {}
    for sample in family.samples:
        for label, value in sample.labels.items():
            labels.setdefault(label, {})[value] = None
    labels.pop("le", None)
    name = family.name + ("_total" if family.type == "counter" else "")
    described = "<br>".join(f"`{label}`: {', '.join(values)}" for label, values in labels.items())
    return f"`{name}`", family.type, described, family.documentation


def limits_section(heading: str) -> str:
    text, limits = LIMITS[heading]
    rows = [(what, f"{n:,}" if isinstance(n, int) else n) for what, n in limits.items()]
    return f"\n## {heading}\n\n{text}\n\n" + table(("What", "Limit"), rows)


def pages() -> dict[str, str]:
    settings = [
        (f"`{s.name}`" + "<br>*live*" * (s.name in LIVE), f"`{s.flag}`<br>`{s.variable}`", s.help)
        for s in SETTINGS.values()
    ]
    families = [each for each in metrics.REGISTRY.collect() if each.name.startswith("tierd_")]
    return {
        "settings.md": SETTINGS_PAGE + table(("Key", "Flag and variable", "Meaning"), settings),
        "metrics.md": METRICS_PAGE
        + table(("Metric", "Type", "Labels", "Meaning"), map(metric_row, families)),
        "limits.md": LIMITS_PAGE + "".join(map(limits_section, LIMITS)),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else DOCS
    for name, text in pages().items():
        (folder / name).write_text(text)
