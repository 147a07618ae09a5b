"""Another name for what is in `remote.requests`."""

from .remote.requests import list_folder as list_folder
