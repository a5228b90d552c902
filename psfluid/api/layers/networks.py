"""Convolution, pooling, normalization and dropout."""

__all__: list[str] = []
