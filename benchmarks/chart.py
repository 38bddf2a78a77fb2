"""CHART CSV...: draws throughput against clients, with a row for each file of curves.py."""

import csv
import sys

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

LINES = {
    "call.run()": ("nnburst, bound", "#1f6fd0", "-"),
    "model.run()": ("nnburst, model.run", "#1f6fd0", "--"),
    "IO binding": ("a copy in each process, IO binding", "#d08020", "-"),
    "private": ("a copy in each process, session.run", "#d08020", "--"),
}


def draw(axes, rows):
    for way, (label, colour, style) in LINES.items():
        clients, median, least, most = (
            [int(row[column]) for row in rows if row["way"] == way]
            for column in ("clients", "median", "least", "most")
        )
        axes.plot(clients, median, style, color=colour, marker="o", markersize=3, label=label)
        axes.fill_between(clients, least, most, color=colour, alpha=0.12, linewidth=0)
    axes.set_title(f"{rows[0]['model']}, {rows[0]['cores']} cores", fontsize=10)
    axes.set_xscale("log")
    axes.set_xticks(clients, map(str, clients))
    axes.set(xlabel="client processes", ylim=(0, None))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)


chart, *tables = sys.argv[1:]
figure = Figure(figsize=(11, 0.4 + 2.6 * len(tables)), layout="constrained")
for table, panels in zip(tables, figure.subplots(len(tables), 3, squeeze=False), strict=True):
    with open(table) as file:
        rows = list(csv.DictReader(file))
    for model, axes in zip(
        sorted({row["model"] for row in rows}, key=str.lower), panels, strict=False
    ):
        draw(axes, [row for row in rows if row["model"] == model])
    panels[0].set_ylabel("calls per second")
figure.legend(
    *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
)
with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nnburst"}):
    figure.savefig(
        chart, metadata={"Date": None, "Creator": None} if chart.endswith("svg") else None
    )
