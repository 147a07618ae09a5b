"""Live states: their tensors, the matching of their names, and snapshots."""
