"""results.json as the tables of docs/performance.md, and as the README's chart."""

import json
import re
from html import escape
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[1] / "docs"
_CHARTED = ("generate", "vision_language", "classify", "ocr")
_LEFT, _WIDTH, _STEP = 470, 330, 22


def meets(row):
    sign, limit = row["target"].split()
    return row["median"] >= float(limit) if sign == ">=" else row["median"] <= float(limit)


def table(rows):
    yield "| Work | Measure | Median (quartiles) | Target | Detail |\n|---|---|---|---|---|"
    for row in rows:
        figure = f"{row['median']:g}" + f" ({row['low']:g} to {row['high']:g})" * (row["low"] != row["high"])
        target = row["target"].replace(">=", "≥").replace("<=", "≤")
        target += ", **missed**" if target and not meets(row) else ""
        yield f"| {row['work']} | {row['measure']} | {figure} | {target} | {row['detail']} |"


def setting(results):
    runs = list(results.values())
    machines = " and ".join(sorted({f"{run['threads']} threads of an {run['cpu']}" for run in runs}))
    versions = sorted({f"{name} {number}" for run in runs for name, number in run["versions"].items()})
    return f"Measured on {machines}, with {', '.join(versions)}."


def chart(rows):
    scale, height = _WIDTH / max(row["high"] for row in rows), _STEP * (len(rows) + 2)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{height}" style="font: 12px sans-serif">'
    yield f'<rect width="860" height="{height}" fill="white"/>'
    yield '<text x="10" y="18" font-weight="bold">Times as fast as the peer, with quartiles. The line is 1.</text>'
    for index, row in enumerate(rows, 2):
        y, (low, median, high) = index * _STEP, (round(row[key] * scale) for key in ("low", "median", "high"))
        label = escape(f"{row['work']}, {row['measure'].removeprefix('speed ')}")
        colour = "#3274b5" if row["median"] >= 1 else "#d9822b"
        yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{label}</text>'
        yield f'<rect x="{_LEFT}" y="{y - 7}" width="{median}" height="14" fill="{colour}"/>'
        yield f'<path d="M{_LEFT + low} {y}H{_LEFT + high}" stroke="black"/>'
        yield f'<text x="{_LEFT + max(high, round(scale)) + 6}" y="{y + 4}">{row["median"]:.2f}</text>'
    yield f'<path d="M{_LEFT + round(scale)} 30V{height - 8}" stroke="#555" stroke-dasharray="3"/></svg>'


def publish():
    results, page = json.loads(RESULTS.read_text()), DOCS / "performance.md"

    def filled(match):
        rows = [row for name in match[2].split() for row in results.get(name, {}).get("rows", ())]
        body = setting(results) if match[2] == "setting" else "\n".join(table(rows))
        return f"{match[1]}\n{body}\n<!-- end -->"

    page.write_text(re.sub(r"(<!-- results: (.*?) -->).*?<!-- end -->", filled, page.read_text(), flags=re.S))
    rows = [row for name in _CHARTED for row in results.get(name, {}).get("rows", ())]
    if rows := [row for row in rows if row["measure"].startswith("speed over") and row["target"]]:
        (DOCS / "speed.svg").write_text("\n".join(chart(rows)) + "\n")


if __name__ == "__main__":
    publish()
