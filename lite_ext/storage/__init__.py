"""Saved models: their file, the state that it holds, and migrations from older formats."""

from lite_ext.storage.file import load, save

__all__ = ["load", "save"]
