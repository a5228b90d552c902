"""The encoding of Criteo's format, by its former name."""

from psfluid.data.encoding import Encoding


def CriteoReader(encoding: Encoding | None = None, require_label: bool = False) -> Encoding:
    """`encoding`, with or without its label."""
    encoding = encoding or Encoding()
    return encoding if require_label else encoding.features
