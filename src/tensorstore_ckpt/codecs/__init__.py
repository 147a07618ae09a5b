"""Chunk codecs: bytes in, bytes out."""
