"""What a checkpoint is made of, as FORMAT.md defines it. Pure data, no I/O."""
