"""The `tsckpt` command: parsing and printing only."""
