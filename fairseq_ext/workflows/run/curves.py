"""curves.png: a run's losses, rate and validation BLEU so far, from its log."""

from pathlib import Path
from typing import Any

from fairseq_ext.workflows import logs

_PANELS = {
    "Loss, bits a token": {"training": "loss", "validation": "valid_loss"},
    "Learning rate": {"training": "lr"},
    "Validation BLEU": {"validation": "valid_bleu"},
}
_STYLES: dict[str, dict[str, Any]] = {
    "training": {"color": "#8d9bb0"},
    "validation": {"color": "#2f6fba", "marker": "."},
}


def draw_curves(log: Path, path: Path) -> None:
    from matplotlib.figure import Figure

    from fairseq_ext.inspection.plotting import save

    found = logs.series(log, [key for curves in _PANELS.values() for key in curves.values()])
    panels = {
        title: curves for title, curves in _PANELS.items() if any(found[key] for key in curves.values())
    }
    if not panels:
        return
    figure = Figure(figsize=(4 * len(panels), 3.2))
    figure.subplots_adjust(left=0.16 / len(panels), right=0.98, bottom=0.16, top=0.9, wspace=0.28)
    for axes, (title, curves) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for label, key in curves.items():
            points = sorted(found[key].items())
            axes.plot(
                [update for update, _ in points],
                [value for _, value in points],
                label=label,
                **_STYLES[label],
            )
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xlabel("Updates")
        if len(curves) > 1:
            axes.legend(frameon=False, loc="upper right")
    save(figure, path)
