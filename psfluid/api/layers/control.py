"""Branches, loops and recurrent blocks."""

__all__: list[str] = []
