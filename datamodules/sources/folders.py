"""Looking through the folder of a downloaded data set."""

import os
from pathlib import Path


def files_within(path: str, levels: int) -> list[Path]:
    """The files in a folder (level 1) and its subfolders, sorted; none if it is not a readable folder."""
    top = os.path.expanduser(path)  # noqa: PTH111 (Path would read an empty path as the current folder)
    files: list[Path] = []
    for folder, subfolders, names in os.walk(top, followlinks=True):
        files += [Path(os.path.abspath(folder), name) for name in names]  # noqa: PTH100 (keeps the names of links)
        if len(Path(folder).parts) - len(Path(top).parts) + 1 >= levels:
            subfolders.clear()
    return sorted(files)
