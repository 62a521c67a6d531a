"""Draws the README's chart from the last run of the manager benchmark."""

import json

import numpy as np
from matplotlib.figure import Figure

from benchmarks import harness

OPERATIONS = {"save": "save to durable", "restore": "restore", "reshard": "restore on a 2x4 mesh"}


def main():
    rows = json.loads((harness.RESULTS / "manager.json").read_text())
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, devices in zip(figure.subplots(1, 2, sharey=True, sharex=True), (8, 1)):
        for position, (operation, label) in enumerate(OPERATIONS.items()):
            mine = [row for row in rows if (row["devices"], row["figure"]) == (devices, operation)]
            places = np.arange(len(mine))
            ratios = [row["x stock"] for row in mine]
            bars = axes.barh(places + 0.27 * (position - 1), ratios, 0.27, label=label)
            axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
        axes.set_yticks(places, [row["state"] for row in mine])
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(f"saved from {devices} device{'s' * (devices > 1)}", fontsize=10)
        axes.set_xlabel("times as fast as stock Orbax")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.savefig(harness.RESULTS / "speed.png", dpi=110)
    print(f"drew {harness.RESULTS / 'speed.png'}")


if __name__ == "__main__":
    main()
