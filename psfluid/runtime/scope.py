"""Where state lives between runs."""

from collections.abc import Iterable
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

    def get_all(self, names: Iterable[str]) -> list[Any]:
        """`get` of each name. A small step would otherwise spend much of its time on the calls."""
        own = self._vars.get
        return [found.data if (found := own(name)) and not found.offsets else self.get(name) for name in names]

    def put_all(self, names: Iterable[str], values: Iterable[Any]) -> None:
        """`put` each of the first `values`, unless it is there already, as one that was updated in place is."""
        own = self._vars.get
        for name, value in zip(names, values):  # noqa: B905
            if not (found := own(name)) or found.data is not value or found.offsets:
                self.put(name, value)
