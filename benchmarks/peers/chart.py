"""Draws the chart that compares nnburst with other tools."""

import matplotlib as mpl
from matplotlib.figure import Figure

from .roster import IN_PROCESS, PEERS

_PANELS = [
    ("256 B, one client: median µs (lower is better)", 256, 1, "p50_us"),
    ("25 MB, one client: median µs (lower is better)", 25_000_000, 1, "p50_us"),
    ("256 B, 64 clients: calls/s (higher is better)", 256, 64, "calls_per_second"),
]


def draw(rows, path):
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    for axes, (title, size, clients, field) in zip(
        figure.subplots(1, 3, sharey=True), _PANELS, strict=True
    ):
        cell = {
            r["peer"]: r[field]
            for r in rows
            if (r["bytes"], r["clients"], r["gap_ms"]) == (size, clients, 0)
        }
        for place, peer in enumerate(PEERS):
            colour = (
                "#999999" if peer == IN_PROCESS else "#1f6fd0" if "nnburst" in peer else "#e0a050"
            )
            if value := cell.get(peer):
                bars = axes.barh(place, value, color=colour)
                axes.bar_label(bars, [f"{value:,.{int(value < 100)}f}"], padding=3, fontsize=9)
        axes.set(xscale="log", xlim=(min(cell.values()) / 3, max(cell.values()) * 4))
        axes.set_title(title, fontsize=10)
        axes.set_yticks(range(len(PEERS)), PEERS)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nnburst"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
