"""Tensor arrays as values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_BITS = 4
_DIGIT = (1 << _BITS) - 1
_HERE = -1

# A trie over the digits of an index, lowest first. A node keeps its own element under _HERE, and is never changed.
_Node = dict[int, Any]


@dataclass(slots=True, eq=False)  # not frozen only because that doubles the cost of making one
class TensorArray:
    """A list of tensors that may have gaps. In a gradient, a gap stands for zeros.

    Writing makes a new array that shares all but a few small nodes with the old one.
    """

    length: int = 0
    root: _Node = field(default_factory=dict)

    @classmethod
    def of(cls, elements: Iterable[Any]) -> "TensorArray":
        """The array of `elements`, with a gap for each None."""
        root: _Node = {}
        length = 0
        for length, element in enumerate(elements, 1):
            node, index = root, length - 1
            while index:
                node, index = node.setdefault(index & _DIGIT, {}), index >> _BITS
            node[_HERE] = element
        return cls(length, root)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return map(self.get, range(self.length))

    def get(self, index: int) -> Any:
        """The element at `index`, which is not negative, or None."""
        node: Any = self.root
        while index and node:
            node, index = node.get(index & _DIGIT), index >> _BITS
        return node.get(_HERE) if node else None

    def any_element(self) -> Any:
        """One of the elements, or None if there are only gaps."""

        def search(node: _Node) -> Any:
            found = (item if key == _HERE else search(item) for key, item in node.items())
            return next((element for element in found if element is not None), None)

        return search(self.root)

    def written(self, index: int, element: Any) -> "TensorArray":
        """This array with `element` at `index`, which is not negative."""
        root = node = self.root.copy()
        rest = index
        while rest:
            child = node[rest & _DIGIT] = dict(node.get(rest & _DIGIT, ()))
            node, rest = child, rest >> _BITS
        node[_HERE] = element
        return TensorArray(max(self.length, index + 1), root)

    def merged(self, other: "TensorArray", combine: Callable[[Any, Any], Any]) -> "TensorArray":
        """The elements of both, combined where both have one. It takes time only for what they have in common."""

        def merge(a: _Node, b: _Node) -> _Node:
            node = a.copy()
            for key, item in b.items():
                if item is not None:
                    own = a.get(key)
                    node[key] = item if own is None else combine(own, item) if key == _HERE else merge(own, item)
            return node

        return TensorArray(max(self.length, other.length), merge(self.root, other.root))
