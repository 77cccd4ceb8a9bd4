"""The plots of a study."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from fairseq_ext.inspection.plotting import save
from fairseq_ext.workflows.study.measures import values

BLUE, GREY = "#2f6fba", "#b9c4d2"


def _ranked(study: dict[str, Any]) -> dict[str, Any]:
    """The systems that have a result, the lowest validation loss first."""
    sound = {name: system for name, system in study["systems"].items() if values(system, "loss")}
    return dict(sorted(sound.items(), key=lambda item: statistics.fmean(values(item[1], "loss"))))


def draw_quality(study: dict[str, Any], path: Path) -> None:
    """A row for each system: its quality beside its costs."""
    systems = _ranked(study)
    figure = Figure(figsize=(9, 1.2 + 0.28 * len(systems)), layout="constrained")
    panels = {
        "Test BLEU (a dot for each seed)": lambda system: values(system, "bleu"),
        "Training, minutes": lambda system: values(system, "minutes"),
        "Decoding, lines a second": lambda system: [system["lines_per_second"]],
    }
    grid = figure.subplots(1, len(panels), sharey=True, width_ratios=(2, 1, 1))
    for axes, (title, of) in zip(grid, panels.items(), strict=True):
        for row, system in enumerate(systems.values()):
            found = of(system)
            axes.barh(row, statistics.fmean(found), color=BLUE if axes is grid[0] else GREY, height=0.7)
            if axes is grid[0]:
                axes.plot(found, [row] * len(found), ".", color="black", markersize=5)
        axes.set_title(title, fontsize=10, loc="left")
    grid[0].set_yticks(range(len(systems)), list(systems))
    grid[0].invert_yaxis()
    save(figure, path)


def draw_curves(study: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (name, system) in enumerate(_ranked(study).items()):
        color, line = colormaps["tab10"](index % 10), ".-" if index < 10 else ".--"
        for seed, curve in enumerate(values(system, "curve")):
            label = None if seed else name
            axes.plot(
                [x for x, _ in curve], [y for _, y in curve], line, color=color, linewidth=1, label=label
            )
    axes.set(xlabel="Updates", ylabel="Validation loss, bits a token (a line for each seed)")
    if axes.lines:
        figure.legend(loc="outside right upper", frameon=False)
    save(figure, path)
