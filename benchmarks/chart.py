"""Draws the race's leads, and a learning drafter's progress."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}


def draw_leads(leads: dict[str, list[float]], title: str, path: Path) -> None:
    """A bar for each median, from 1x, and a dot for each run."""
    figure = Figure(figsize=(8, 0.8 + 0.35 * len(leads)), layout="constrained")
    axes = figure.subplots()
    for name, each in leads.items():
        axes.barh(name, median(each) - 1, left=1, height=0.6, color="#7aa6d6")
        axes.plot(each, [name] * len(each), ".", color="#1c3d5f")
        axes.text(1.07 * max(1, *each), name, f"{median(each):.3g}x", va="center")
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_xlim(0.5, 1.6 * max(max(each) for each in leads.values()))
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None})


def draw_curves(curves: dict[str, list[float]], path: Path) -> None:
    """Each curve has a mean acceptance length for each minute."""
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, lengths in curves.items():
        axes.plot([minute + 0.5 for minute in range(len(lengths))], lengths, ".-", label=name)
    axes.set(xlabel="Minutes of serving", ylabel="Tokens a step", xlim=(0, None), ylim=(1, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None})
