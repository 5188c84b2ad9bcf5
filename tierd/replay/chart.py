"""Draws hit rate against size, in plain ASCII."""

from collections.abc import Mapping, Sequence

import numpy as np

_HEIGHT, _WIDTH, _MARGIN = 12, 61, 8


def draw(sizes: Sequence[int], labels: Sequence[str], rates: Mapping[str, Sequence[float]]) -> str:
    """Needs two or more `sizes`, in rising order. Each curve is marked with its name's initial."""
    logs = np.log(sizes)
    columns = np.rint((logs - logs[0]) / (logs[-1] - logs[0]) * (_WIDTH - 1)).astype(int).tolist()
    top = max(max(curve) for curve in rates.values()) or 1.0
    grid = [[" "] * _WIDTH for _ in range(_HEIGHT + 1)]
    for name, curve in rates.items():
        heights = np.array(curve) / top * _HEIGHT
        for x, y in enumerate(np.interp(range(_WIDTH), columns, heights)):
            row = grid[_HEIGHT - round(y)]
            if x in columns:
                row[x] = name[0].upper() if row[x] == " " else "*"
            elif row[x] == " ":
                row[x] = "."
    lines = ["Hit rate against size (log scale)"]
    for at, row in enumerate(grid):
        rate = "" if at % 3 else f"{top * (1 - at / _HEIGHT):.1%}"
        lines.append(f"{rate:>{_MARGIN - 2}} |{''.join(row)}".rstrip())
    ticks = "".join("+" if x in columns else "-" for x in range(_WIDTH))
    axis = ""
    for x, label in zip(columns, labels):
        if (start := max(1, _MARGIN + x - len(label) // 2)) > len(axis):
            axis = axis.ljust(start) + label
    legend = "   ".join([*(f"{name[0].upper()} {name}" for name in rates), "* several"])
    return "\n".join([*lines, " " * _MARGIN + ticks, axis, " " * _MARGIN + legend])
