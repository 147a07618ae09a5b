"""Lightning's checkpoints in our format: `Trainer(callbacks=[TensorstoreCallback()])`."""

try:
    import lightning  # noqa: F401
except ImportError as error:
    raise ImportError(f"The plugin needs Lightning ({error}). Run `pip install lightning`.") from error

from .callback import TensorstoreCallback
from .cli import TensorstoreCLI
from .loading import load_from_checkpoint
from .plugin import TensorstoreCheckpointIO

__all__ = ["TensorstoreCLI", "TensorstoreCallback", "TensorstoreCheckpointIO", "load_from_checkpoint"]
