"""Learning rates that change with the step."""

__all__: list[str] = []
