"""A TensorBoard event file. `SummaryWriter` would start a thread for each, and write an event for each value."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from time import time, time_ns

import numpy as np
from PIL.Image import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

_BINS = 30
_NAME_LENGTH = 50


def folder_names(names: Sequence[str]) -> list[str]:
    """For any texts. They are numbered if two would share a folder on some file system."""
    plain = [re.sub(r"[^\w-]+", "_", name)[:_NAME_LENGTH] or "_" for name in names]
    distinct = len({name.casefold() for name in plain}) == len(plain)
    return plain if distinct else [f"{number}_{name}" for number, name in enumerate(plain, 1)]


class EventFile:
    """A new file in the folder. It hides what earlier ones hold from `first_round` on, as after a kill."""

    def __init__(self, folder: Path, first_round: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        seconds, nanoseconds = divmod(time_ns(), 10**9)  # TensorBoard reads the files in the order of their names
        self.path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}"
        self.path.touch(exist_ok=False)
        self.write(Event(file_version="brain.Event:2"))
        self.write(Event(step=first_round, session_log=SessionLog(status=SessionLog.START)))

    def write(self, event: Event) -> None:
        event.wall_time = time()
        with self.path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

    def scalars(self, values: dict[str, float], round_number: int) -> None:
        event = Event(step=round_number)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self.write(event)

    def histogram(self, tag: str, values: np.ndarray, round_number: int) -> None:
        """Of finite values."""
        margin = 1e-6 * np.abs(values).max() or 1e-6  # numpy would spread equal values over a range of 1
        counts, edges = np.histogram(values, _BINS, (values.min() - margin, values.max() + margin))
        event = Event(step=round_number)
        sums = {"num": len(values), "sum": values.sum(), "sum_squares": values @ values}
        bins = {"min": edges[0], "max": edges[-1], "bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}
        event.summary.value.add(tag=tag, histo=sums | bins)
        self.write(event)

    def picture(self, tag: str, picture: Image, round_number: int) -> None:
        event, png = Event(step=round_number), io.BytesIO()
        picture.save(png, "PNG")
        size = {"width": picture.width, "height": picture.height, "colorspace": 3}
        event.summary.value.add(tag=tag, image=size | {"encoded_image_string": png.getvalue()})
        self.write(event)
