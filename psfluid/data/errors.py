"""The error that bad input raises."""


class DataError(ValueError):
    """A file cannot be read. `line` and `column` count from 1, and are None where the fault has no such place."""

    def __init__(self, path: str, problem: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(path, problem, line, column)  # pickle rebuilds an exception from these
        self.path, self.problem, self.line, self.column = path, problem, line, column

    def __str__(self) -> str:
        places = [f"{name} {at}" for name, at in (("line", self.line), ("column", self.column)) if at is not None]
        return f"{', '.join([self.path, *places])}: {self.problem}"
