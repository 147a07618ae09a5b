"""Containers. They differ only in how they place bytes and how they commit."""
