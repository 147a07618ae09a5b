"""Support for training frameworks. Only `lightning` and `transformers`, which are public, import theirs at once."""
