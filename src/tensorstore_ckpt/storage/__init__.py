"""Byte ranges in, and durable files out."""
