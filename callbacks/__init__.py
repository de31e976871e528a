"""What rank 0 does as a run goes on: progress lines, curves, the use of devices, and checkpoints."""

from fedlightning.federation.progress import Callback

from .checkpoints import Checkpoints
from .progress import ProgressLines
from .round_logs import DeviceLog, WeightLog
from .scalars import Tags, ToLogger
from .tensorboard import TensorBoard

__all__ = ["Callback", "Checkpoints", "DeviceLog", "ProgressLines", "Tags", "TensorBoard", "ToLogger", "WeightLog"]
