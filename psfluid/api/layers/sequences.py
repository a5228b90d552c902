"""Layers on sequences."""

__all__: list[str] = []
