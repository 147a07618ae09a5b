"""Hugging Face transformers: a model from any checkpoint, and a `Trainer` that saves through the manager."""

try:
    import torch  # noqa: F401  transformers imports without it, and fails later.
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"This module needs transformers and torch ({error}). Run `pip install 'transformers[torch]'`."
    ) from error

from .model import from_pretrained
from .trainer import TensorstoreMixin, TensorstoreTrainer

__all__ = ["TensorstoreMixin", "TensorstoreTrainer", "from_pretrained"]
