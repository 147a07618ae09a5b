"""Foreign files behind the same small read interface as a checkpoint."""
