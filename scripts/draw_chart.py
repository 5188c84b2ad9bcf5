"""Prints the chart of docs/performance.md, from that page's own tables. `make docs` runs it."""

from collections.abc import Iterator
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
LEFT, UNIT, ROW, WIDTH = 330, 170, 20, 820
_SPEEDS = ("GB/s", "µs")


def rows() -> Iterator[tuple[str, str, float, float]]:
    """The section, path, ratio and target of each speed that has a target."""
    section, header = "", [""]
    for line in PAGE.read_text().splitlines():
        cells = [cell.strip(" *").replace("`", "") for cell in line.strip("|").split("|")]
        if line.startswith("## "):
            section = line[3:]
        elif cells[0] == "Path":
            header = cells
        elif (row := dict(zip(header, cells))).get("Target") and row["Result"].endswith(_SPEEDS):
            ratio = min(map(float, row["Ratio"].split("/")))
            yield section, row["Path"], ratio, float(row["Target"])


def chart() -> Iterator[str]:
    y, last = 24, ""
    yield f'<text x="10" y="{y}">Speed as a share of the baseline. The mark is the target.</text>'
    for section, path, ratio, target in rows():
        if section != last:
            y, last = y + ROW + 8, section
            yield f'<text x="10" y="{y}" font-weight="bold">{escape(section)}</text>'
        y, end, mark = y + ROW, round(ratio * UNIT), LEFT + round(target * UNIT)
        colour = "#3b7dd8" if ratio >= target else "#e08a2e"
        yield f'<text x="20" y="{y}">{escape(path)}</text>'
        yield f'<rect x="{LEFT}" y="{y - 11}" width="{end}" height="13" fill="{colour}"/>'
        yield f'<rect x="{mark - 1}" y="{y - 14}" width="2" height="19"/>'
        yield f'<text x="{WIDTH - 55}" y="{y}">{ratio:.2f}</text>'


if __name__ == "__main__":
    shapes, drawn = list(chart()), list(rows())
    height = 40 + ROW * len(drawn) + (ROW + 8) * len({section for section, *_ in drawn})
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"')
    print(f' width="{WIDTH}" font-family="sans-serif" font-size="13">')
    print('<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>", sep="\n")
