"""The error that bad input raises."""


class DataError(ValueError):
    """Input cannot be read. Places count from 1, and are None where the fault has none; a table has rows, not lines."""

    def __init__(
        self, path: str, problem: str, line: int | None = None, column: int | None = None, row: int | None = None
    ) -> None:
        super().__init__(path, problem, line, column, row)  # pickle rebuilds an exception from these
        self.path, self.problem, self.line, self.column, self.row = path, problem, line, column, row

    def __str__(self) -> str:
        places = {"line": self.line, "row": self.row, "column": self.column}
        return ", ".join([self.path, *(f"{name} {at}" for name, at in places.items() if at)]) + f": {self.problem}"
