"""Draws a run of the suite against a baseline as an SVG chart, and prints it as a Markdown table.

usage: chart.py RESULTS.csv BASELINE.csv CHART.svg

RESULTS is what `moekit bench --suite --csv` writes. BASELINE has shape, format, tokens,
experts_hit and best_us. Ratios are scaled by the experts hit, which random routing varies.
"""

import csv
import math
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"]
PANEL, LEFT, TOP, HEIGHT = 180, 50, 50, 240
LOW, HIGH = 0.5, 1.2


class Cell(NamedTuple):
    format: str
    shape: str
    tokens: int
    time: float
    ratio: float


def read(path: Path) -> dict[tuple[str, str, int], dict[str, str]]:
    with path.open(newline="") as file:
        return {(r["format"], r["shape"], int(r["tokens"])): r for r in csv.DictReader(file)}


def join(results: Path, baseline: Path) -> list[Cell]:
    theirs = read(baseline)
    cells = []
    for key, ours in read(results).items():
        if key in theirs:
            time = float(ours["median_us"])
            work = float(ours["experts_hit"]) / float(theirs[key]["experts_hit"])
            cells.append(Cell(*key, time, time / work / float(theirs[key]["best_us"])))
    return cells


def table(cells: list[Cell]) -> str:
    counts = sorted({cell.tokens for cell in cells})
    lines = [["format", "shape", *(f"T = {n}" for n in counts)], ["---"] * (len(counts) + 2)]
    for row in dict.fromkeys((cell.format, cell.shape) for cell in cells):
        texts = {
            c.tokens: f"{c.time:.{int(c.time < 100)}f} ({c.ratio:.2f})"
            for c in cells
            if (c.format, c.shape) == row
        }
        lines.append([*row, *(texts.get(n, "") for n in counts)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def text(x: float, y: float, words: str, anchor: str = "middle", color: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{color}">{words}</text>'


def height_of(ratio: float) -> float:
    return TOP + HEIGHT * (HIGH - ratio) / (HIGH - LOW)


def panel(cells: list[Cell], shapes: list[str], left: float) -> list[str]:
    counts = sorted({cell.tokens for cell in cells})
    span = max(math.log(counts[-1]), 1.0)
    across = {n: left + 15 + (PANEL - 45) * math.log(n) / span for n in counts}
    mean = geometric_mean(cell.ratio for cell in cells)
    parts = [text(left + PANEL / 2, TOP - 8, f"{cells[0].format}: {mean:.2f}")]
    parts += [text(across[n], TOP + HEIGHT + 16, str(n)) for n in counts[:5]]
    for shape, color in zip(shapes, COLORS):
        points = [(across[c.tokens], height_of(c.ratio)) for c in cells if c.shape == shape]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{color}"/>')
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{color}"/>' for x, y in points]
    return parts


def chart(cells: list[Cell]) -> str:
    formats = list(dict.fromkeys(cell.format for cell in cells))
    shapes = list(dict.fromkeys(cell.shape for cell in cells))
    width, bottom = LEFT + PANEL * len(formats), TOP + HEIGHT + 50
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(width / 2, 18, "moekit's time over the best peer's, by tokens (lower is faster)"),
    ]
    for tenth in range(round(LOW * 10), round(HIGH * 10) + 1):
        y, color = height_of(tenth / 10), "#222" if tenth == 10 else "#ddd"
        parts.append(f'<path d="M{LEFT} {y:.1f}H{width}" stroke="{color}"/>')
        parts.append(text(LEFT - 6, y + 4, f"{tenth / 10:.1f}", "end"))
    for index, name in enumerate(formats):
        parts += panel([c for c in cells if c.format == name], shapes, LEFT + index * PANEL)
    for index, (shape, color) in enumerate(zip(shapes, COLORS)):
        parts.append(text(LEFT + index * 150, bottom - 8, shape, "start", color))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    results, baseline, output = map(Path, sys.argv[1:])
    cells = join(results, baseline)
    if not cells:
        sys.exit(f"{results} and {baseline} have no cell in common")
    output.write_text(chart(cells))
    print(table(cells))


if __name__ == "__main__":
    main()
