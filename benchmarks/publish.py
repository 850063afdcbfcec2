"""results.json as the tables of docs/performance.md, and as the README's chart."""

import json
import re
from collections import defaultdict
from html import escape
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[1] / "docs"
_CHARTED = ("generate", "drafting", "vision_language", "classify", "detect", "ocr", "text", "speech")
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
    versions = sorted({f"{name} {number}" for run in results.values() for name, number in run["versions"].items()})
    return f"The versions are {', '.join(versions)}."


def machines(runs):
    return "On " + " and on ".join(sorted({f"{run['threads']} threads of an {run['cpu']}" for run in runs}))


def chart(groups):
    rows = [row for title, group in groups.items() for row in (title, *group)]
    scale = _WIDTH / max(row["high"] for group in groups.values() for row in group)
    height = _STEP * (len(rows) + 2)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{height}" style="font: 12px sans-serif">'
    yield f'<rect width="860" height="{height}" fill="white"/>'
    yield '<text x="10" y="18" font-weight="bold">Times as fast as the peer, with quartiles. The line is 1.</text>'
    for index, row in enumerate(rows, 2):
        if isinstance(row, str):
            yield f'<text x="10" y="{index * _STEP + 4}" font-style="italic">{escape(row)}</text>'
            continue
        y, (low, median, high) = index * _STEP, (round(row[key] * scale) for key in ("low", "median", "high"))
        label = escape(f"{row['work']}, {row['measure'].removeprefix('speed ')}".replace("`", ""))
        colour = "#3274b5" if row["median"] >= 1 else "#d9822b"
        yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{label}</text>'
        yield f'<rect x="{_LEFT}" y="{y - 7}" width="{median}" height="14" fill="{colour}"/>'
        yield f'<path d="M{_LEFT + low} {y}H{_LEFT + high}" stroke="black"/>'
        yield f'<text x="{_LEFT + max(high, round(scale)) + 6}" y="{y + 4}">{row["median"]:.2f}</text>'
    yield f'<path d="M{_LEFT + round(scale)} 30V{height - 8}" stroke="#555" stroke-dasharray="3"/></svg>'


def publish():
    results, page = json.loads(RESULTS.read_text()), DOCS / "performance.md"

    def filled(match):
        runs = [results[name] for name in match[2].split() if name in results]
        lines = [f"{machines(runs)}:\n", *table(row for run in runs for row in run["rows"])]
        body = setting(results) if match[2] == "setting" else "\n".join(lines)
        return f"{match[1]}\n{body}\n<!-- end -->"

    page.write_text(re.sub(r"(<!-- results: (.*?) -->).*?<!-- end -->", filled, page.read_text(), flags=re.S))
    groups = defaultdict(list)
    for run in (results[name] for name in _CHARTED if name in results):
        groups[machines([run])] += [r for r in run["rows"] if r["measure"].startswith("speed over") and r["target"]]
    if groups:
        (DOCS / "speed.svg").write_text("\n".join(chart(groups)) + "\n")


if __name__ == "__main__":
    publish()
