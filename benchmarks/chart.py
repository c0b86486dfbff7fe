"""Draws docs/speed.svg from the first table of docs/performance.md: `python -m benchmarks.chart`."""

from pathlib import Path

_DOCS = Path(__file__).parents[1] / "docs"
_COLOURS = {"ONNX Runtime": "#b4bcc8", "OpenVINO": "#78849a", "inferloom": "#e0702a"}
_LEFT, _TOP, _UNIT, _BAR = 190, 64, 230, 10


def _first_table(page: str) -> list[dict[str, str]]:
    block = next(block for block in page.split("\n\n") if block.startswith("|"))
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in block.splitlines())
    return [dict(zip(headings, row, strict=True)) for row in rows]


def draw(rows: list[dict[str, str]]) -> str:
    parts = ['<text x="12" y="22" font-weight="bold">Speed in FP32, relative to the faster peer</text>']
    for number, (name, colour) in enumerate(_COLOURS.items()):
        x = _LEFT + 130 * number
        parts.append(
            f'<rect x="{x}" y="36" width="10" height="10" fill="{colour}"/><text x="{x + 15}" y="45">{name}</text>'
        )
    y, longest = _TOP, 1.0
    for row in (row for row in rows if row["inferloom"]):
        *peers, ours = times = [float(row[name].split()[0]) for name in _COLOURS]
        label = f"{row['workload']}, {row['threads']} thread{'s' * (row['threads'] != '1')}"
        parts.append(f'<text x="{_LEFT - 8}" y="{y + 19}" text-anchor="end">{label}</text>')
        for seconds, colour in zip(times, _COLOURS.values(), strict=True):
            width = _UNIT * min(peers) / seconds
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="{_BAR - 1}" fill="{colour}"/>')
            y += _BAR
        parts.append(f'<text x="{_LEFT + _UNIT * min(peers) / ours + 5:.0f}" y="{y}">{row["speed-up"]}</text>')
        y, longest = y + _BAR, max(longest, min(peers) / ours)
    size = f'width="{_LEFT + _UNIT * longest + 50:.0f}" height="{y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    (_DOCS / "speed.svg").write_text(draw(_first_table((_DOCS / "performance.md").read_text())))
