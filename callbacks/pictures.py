"""Matrices as pictures."""

import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from fedlightning.display import shortened

_NAME_LENGTH = 28
_CELLS_WITH_TEXT = 700


def heat_map(matrix: pd.DataFrame, title: str) -> np.ndarray:
    """RGB [height, width, 3]. Counts are written in their cells and coloured on a log scale; other values get a bar."""
    values = matrix.to_numpy()
    counts = values.dtype.kind == "i" and values.size <= _CELLS_WITH_TEXT
    rows, columns = values.shape
    size = min(3.2 + columns * (0.65 if counts else 0.28), 18), min(2.4 + rows * 0.28, 20)
    figure = Figure(size, dpi=90, layout="constrained")
    axes = figure.subplots()
    shades = np.log1p(values) if counts else values
    image = axes.imshow(shades, aspect="auto", vmin=0)
    if counts:
        for (row, column), count in np.ndenumerate(values):
            colour = "black" if shades[row, column] > 0.6 * shades.max() else "white"
            axes.text(column, row, f"{count:,}", ha="center", va="center", size=8, color=colour, in_layout=False)
    else:
        figure.colorbar(image)
    # Names come from users' files, and must not be read as TeX.
    axes.set_xticks(range(columns), _short(matrix.columns), rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(rows), _short(matrix.index), parse_math=False)
    axes.set(xlabel=matrix.columns.name, ylabel=matrix.index.name)
    figure.suptitle(title)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def _short(names: pd.Index) -> list[str]:
    return [shortened(name, _NAME_LENGTH) for name in names]
