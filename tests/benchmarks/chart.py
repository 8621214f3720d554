"""Draw docs/speed.svg from the first table of docs/performance.md: python -m tests.benchmarks.chart"""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \| ([\d.,]+) s \| ([\d.]+) s \| ([\d.]+x) \|$", re.MULTILINE)
LABEL_WIDTH, BAR_WIDTH, CAPTION_WIDTH, ROW_HEIGHT = 220, 330, 190, 44
PEER_COLOR, OWN_COLOR = "#9aa0a6", "#1a73e8"


def main():
    rows = ROW.findall((DOCS / "performance.md").read_text().partition("\n## ")[0])
    shapes = ['<text x="10" y="22" font-weight="bold">Time on 2 cores, relative to the peer</text>']
    for index, (job, peer, peer_seconds, seconds, speedup) in enumerate(rows):
        top, share = 40 + ROW_HEIGHT * index, float(seconds) / float(peer_seconds.replace(",", ""))
        shapes.append(f'<text x="{LABEL_WIDTH - 8}" y="{top + 21}" text-anchor="end">{job}</text>')
        for y, width, color, caption in (
            (top, BAR_WIDTH, PEER_COLOR, f"{peer}: {peer_seconds} s"),
            (top + 17, round(BAR_WIDTH * share), OWN_COLOR, f"zephon-prep: {seconds} s ({speedup})"),
        ):
            shapes.append(f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width}" height="15" fill="{color}"/>')
            shapes.append(f'<text x="{LABEL_WIDTH + width + 5}" y="{y + 12}">{caption}</text>')
    size = f'width="{LABEL_WIDTH + BAR_WIDTH + CAPTION_WIDTH}" height="{45 + ROW_HEIGHT * len(rows)}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (DOCS / "speed.svg").write_text("\n".join([header, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
