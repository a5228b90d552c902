"""Layers that read data."""

__all__: list[str] = []
