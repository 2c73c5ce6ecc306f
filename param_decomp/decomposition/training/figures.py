"""Draws a summary as a PNG."""

from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from ..sites import in_order
from .summary import Summary


def write_figure(folder: Path, step: int, summary: Summary) -> None:
    """Waits for the summary, and writes `step-000123.png`, with the step as its title and in its metadata."""
    summary = jax.device_get(summary)
    title = f"Step {step}"
    # Not pyplot, whose global state belongs to the main thread.
    figure = Figure(figsize=(12, 3.6))
    figure.suptitle(title)
    figure.subplots_adjust(left=0.05, right=0.98, bottom=0.15, wspace=0.25)
    density, mean, histogram = figure.subplots(1, 3)
    panels = ((density, summary.density, "Density"), (mean, summary.mean_importance, "Mean importance"))
    for axes, by_site, label in panels:
        for site in in_order(by_site):
            axes.plot(np.sort(by_site[site])[::-1], marker=".", label=site)
        axes.set(xlabel="Component, by rank", ylabel=label, ylim=(-0.02, 1.02))
    # More sites than colours cannot be told apart.
    if len(summary.density) <= 10:
        density.legend(fontsize="x-small", loc="lower left")
    histogram.stairs(summary.histogram, np.linspace(0, 1, len(summary.histogram) + 1), fill=True)
    histogram.set(xlabel="Importance", ylabel="Count")

    # Whoever watches the folder never sees half a picture.
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder / f".step-{step:06d}.part"
    figure.savefig(unfinished, format="png", metadata={"Title": title})
    unfinished.replace(folder / f"step-{step:06d}.png")
