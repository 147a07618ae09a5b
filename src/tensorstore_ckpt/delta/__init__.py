"""Deltas: a tensor's counterpart in a base, the link to that base, encoding and decoding."""
