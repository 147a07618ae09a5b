"""Reads the pickles of `torch.save` with no torch, and with no call of anything that a file names.

`graph` records what a pickle asks for, `builder` makes plain data of what `names` lists, and `layouts` finds the
pickle and the storages in a file. Its `read_state` is the way in.
Only `allowed_objects` runs code, and only that which the program has allowed.
"""
