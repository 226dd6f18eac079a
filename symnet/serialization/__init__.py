"""A model as one safetensors file, with its graph as versioned JSON. docs/storage.md gives the format."""

from symnet.serialization.model import from_bytes, load, save, to_bytes

__all__ = ["from_bytes", "load", "save", "to_bytes"]
