"""Where state lives between runs."""

from typing import Any

from psfluid.runtime.tensor import Tensor


class Scope:
    """Tensors by name. A Scope sees its ancestors' variables, and its own hide theirs."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self._parent = parent
        self._vars: dict[str, Tensor] = {}
        self.part: Any = parent and parent.part  # the trainer whose servers hold some of these variables

    def new_scope(self) -> "Scope":
        """A child of this Scope."""
        return Scope(self)

    def var(self, name: str) -> Tensor:
        """This Scope's own variable of that name, made empty if there is none."""
        if name not in self._vars:
            self._vars[name] = Tensor()
        return self._vars[name]

    def hold(self, name: str, tensor: Tensor) -> None:
        """Make `tensor` itself this Scope's variable of that name."""
        self._vars[name] = tensor

    def find_var(self, name: str) -> Tensor | None:
        """The nearest variable of that name."""
        found = self._vars.get(name)
        return self._parent.find_var(name) if found is None and self._parent else found

    def drop_kids(self) -> None:
        """Nothing is left to drop: a child is freed once nothing refers to it."""

    def local_var_names(self) -> list[str]:
        return list(self._vars)

    def get(self, name: str) -> Any:
        """The value of the nearest variable of that name, or None."""
        found = self._vars.get(name) or self.find_var(name)
        if found is None:
            return None
        return found.value if found.offsets else found.data

    def put(self, name: str, value: Any) -> None:
        """Give `value` itself to the nearest variable of that name, or to a new one here."""
        (self._vars.get(name) or self.find_var(name) or self.var(name)).value = value
