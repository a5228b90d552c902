"""Where a Program's feeds come from: reader functions, loaders and datasets."""


class EOFException(EOFError):
    """A started reader has no more batches."""
