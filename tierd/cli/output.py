"""Prints reports, for people or as JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, TextIO


def report(as_json: bool, data: Any, text: str, file: TextIO | None = None) -> None:
    print(json.dumps(data, indent=2) if as_json else text, file=file)


def plain(value: object) -> str:
    """Escapes control characters, so that a name that a client chose cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(map(plain, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
