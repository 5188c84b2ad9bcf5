"""Writes docs/settings.md and docs/metrics.md from the code. `make docs` runs it."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from prometheus_client.metrics_core import Metric

from tierd import metrics
from tierd.settings.schema import SETTINGS

DOCS = Path(__file__).resolve().parent.parent / "docs"

SETTINGS_PAGE = """\
# Settings

`make docs` writes this page from `tierd/settings/schema.py`.

Each setting is a key in the YAML file of `tierd serve --config FILE`, a flag and a variable. Flags
beat the environment, which beats the file. An unknown key or flag is an error; an unknown `TIERD_*`
variable is a warning. Sizes need a unit (`64Gi`, `64GiB`, `500GB`), as do durations (`500ms`,
`10s`, `2m`).

```yaml
socket: /run/tierd/tierd.sock
ram: {size: 64Gi}
disk: {path: /var/lib/tierd, size: 1Ti}
```

"""

METRICS_PAGE = """\
# Metrics

`make docs` writes this page from `tierd/metrics.py`.

The daemon serves these at `/metrics` on its `http` address, with the usual `process_*` metrics.
They cover the whole node, and each is there at zero from the start, even if its feature is off.
No label holds a key or a pod. `model` also takes the names that clients give.

"""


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


def pages() -> dict[str, str]:
    settings = [(f"`{s.name}`", f"`{s.flag}`<br>`{s.variable}`", s.help) for s in SETTINGS.values()]
    families = [each for each in metrics.REGISTRY.collect() if each.name.startswith("tierd_")]
    return {
        "settings.md": SETTINGS_PAGE + table(("Key", "Flag and variable", "Meaning"), settings),
        "metrics.md": METRICS_PAGE
        + table(("Metric", "Type", "Labels", "Meaning"), map(metric_row, families)),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else DOCS
    for name, text in pages().items():
        (folder / name).write_text(text)
