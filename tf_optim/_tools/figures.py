"""Figures, drawn without pyplot so that they need no display."""

from typing import Any


def new(width: float = 6.4, height: float = 4.0) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("The plot needs matplotlib: `pip install matplotlib`.") from None
    return Figure(figsize=(width, height), dpi=100, layout="constrained")
