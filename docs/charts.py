"""Draws the charts of figures.md from its own tables. Run it as `python docs/charts.py` when they change."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PAGE = Path(__file__).with_name("figures.md")
CHART = re.compile(r"^!\[(.*)\]\((images/.*\.svg)\)\n\n((?:\|.*\n)+)", re.MULTILINE)
"""A chart stands above the table that it draws. Its description labels the axis."""


def draw(label, table):
    """A group of bars for each row, with a bar for the first number in each cell."""
    (_, *columns), _, *rows = [
        [cell.strip(" `") for cell in line.strip("|").split("|")] for line in table.splitlines()
    ]
    figure, axes = plt.subplots(figsize=(7, 1 + 0.25 * len(rows) * len(columns)), layout="constrained")
    height = 0.8 / len(columns)
    for index, column in enumerate(columns):
        texts = [row[index + 1].split()[0] for row in rows]
        values = [float(text.replace(",", "")) for text in texts]
        bars = axes.barh(np.arange(len(rows)) + index * height, values, height, label=column)
        axes.bar_label(bars, texts, padding=3)
    axes.set_yticks(np.arange(len(rows)) + 0.4 - height / 2, [row[0] for row in rows])
    axes.set_xlabel(label)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(columns), frameon=False)
    return figure


if __name__ == "__main__":
    plt.rcParams.update({"svg.hashsalt": "", "svg.fonttype": "none"})  # the same table gives the same file
    for label, path, table in CHART.findall(PAGE.read_text("utf-8")):
        draw(label, table).savefig(PAGE.parent / path, metadata={"Date": None, "Creator": None})
