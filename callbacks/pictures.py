"""Matrices as pictures."""

import math
from functools import cache

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from fedlightning.display import printable, shortened

_NAME_LENGTH = 28
_CELLS_WITH_TEXT = 700
_LINE = 16  # pixels, as are all sizes here
_LEAST_SIDE, _LARGEST_SIDE = 260, 1100
_LIGHT, _DARK = np.array([240, 245, 252]), np.array([12, 62, 140])


def heat_map(matrix: pd.DataFrame, title: str) -> Image.Image:
    """Counts are shaded on a log scale and, if they are few, written in their cells. A missing value is white."""
    values = matrix.to_numpy()
    counts, largest = values.dtype.kind == "i", values[np.isfinite(values)].max(initial=0)
    written = counts and values.size <= _CELLS_WITH_TEXT
    shades = np.log1p(values) / math.log1p(largest or 1) if counts else (values / (largest or 1)).clip(0, 1)
    rows, columns = ([shortened(printable(name), _NAME_LENGTH) for name in axis] for axis in matrix.axes)
    cell_width = _cell(
        len(columns), _width([f"{largest:,}"]) if written else 1 if matrix.columns.name == "round" else _LINE
    )
    cell_height = _cell(len(rows), _LINE)
    left, top, width, height = _width(rows), 3 * _LINE, cell_width * len(columns), cell_height * len(rows)
    upright = _width(columns) <= cell_width or matrix.columns.name == "round"
    axes = f"{matrix.index.name} down, {matrix.columns.name} across; " if matrix.index.name else ""
    scale = f"{axes}darkest: {largest:,}" if counts else f"{axes}darkest: {largest:.3g}"
    size = max(left + width + _LINE, _width([title, scale])), top + height + (2 * _LINE if upright else _width(columns))

    picture = Image.new("RGB", size, "white")
    colours = np.nan_to_num(_LIGHT + shades[..., None] * (_DARK - _LIGHT), nan=255).astype(np.uint8)
    picture.paste(Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST), (left, top))
    draw = ImageDraw.Draw(picture)
    draw.font = _font()
    draw.text((4, 4), title, "black")
    draw.text((4, 4 + _LINE), scale, "dimgray")
    for row in range(0, len(rows), math.ceil(_LINE / cell_height)):
        draw.text((left - 5, top + (row + 0.5) * cell_height), rows[row], "black", anchor="rm")
    for column in range(0, len(columns), math.ceil((_width(columns) if upright else _LINE) / cell_width)):
        middle = left + column * cell_width + cell_width // 2
        if upright:
            draw.text((middle, top + height + 5), columns[column], "black", anchor="ma")
        else:
            picture.paste(_turned(columns[column]), (middle - _LINE // 2, top + height))
    for (row, column), count in np.ndenumerate(values) if written else ():
        place = left + (column + 0.5) * cell_width, top + (row + 0.5) * cell_height
        draw.text(place, f"{count:,}", "white" if shades[row, column] > 0.55 else "black", anchor="mm")
    return picture


def _cell(count: int, wanted: int) -> int:
    return max(1, min(max(wanted, _LEAST_SIDE // count), _LARGEST_SIDE // count))


def _turned(text: str) -> Image.Image:
    label = Image.new("RGB", (_width([text]), _LINE), "white")
    ImageDraw.Draw(label).text((5, _LINE // 2), text, "black", _font(), anchor="lm")
    return label.transpose(Image.Transpose.ROTATE_90)


def _width(texts: list[str]) -> int:
    """Of the widest, with a margin."""
    return math.ceil(max(map(_font().getlength, texts))) + 10


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 12, layout_engine=ImageFont.Layout.BASIC)
    except OSError:  # Pillow's own has few letters beyond ASCII
        return ImageFont.load_default(12)
