"""Checkpoints of a running job: the manager, retention, and saving in the background."""
