"""Layers that call back into Python."""

__all__: list[str] = []
