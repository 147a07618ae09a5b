"""Another name for what is in `local.system`."""

from .local.system import flush_path as flush_path
