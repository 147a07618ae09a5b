"""Rounding, casting, quantization and pruning. None of it happens unless a rule asks for it."""
