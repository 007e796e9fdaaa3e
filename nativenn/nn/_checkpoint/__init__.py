"""The checkpoint file, and how layers are written in it."""
