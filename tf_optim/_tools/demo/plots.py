"""Figures, drawn without pyplot so that they need no display."""

import pathlib
from typing import Any

from tf_optim._tools.demo.training import Curves

LOSS_LABEL = "loss (nats per byte)"


def new_figure(width: float = 6.4, height: float = 4.0) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("The plot needs matplotlib: `pip install matplotlib`.") from None
    return Figure(figsize=(width, height), dpi=100, layout="constrained")


def save_losses(figure: Any, curves: Curves, path: pathlib.Path) -> None:
    axes = figure.subplots()
    axes.plot(curves.steps, curves.training, marker=".", label="training")
    axes.plot(curves.steps, curves.held_out, marker=".", label="held out")
    axes.set(xlabel="step", ylabel=LOSS_LABEL)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
