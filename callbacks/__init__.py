"""What rank 0 does as a run goes on: progress lines, TensorBoard, the use of devices, and checkpoints."""

from .checkpoints import Checkpoints
from .devices import DeviceLog
from .progress import ProgressLines
from .tensorboard import TensorBoard

__all__ = ["Checkpoints", "DeviceLog", "ProgressLines", "TensorBoard"]
