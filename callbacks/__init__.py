"""What rank 0 does as a run goes on: progress lines, TensorBoard and checkpoints."""

from .checkpoints import Checkpoints
from .progress import ProgressLines
from .tensorboard import TensorBoard

__all__ = ["Checkpoints", "ProgressLines", "TensorBoard"]
