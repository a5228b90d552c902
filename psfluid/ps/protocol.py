"""The verbs and names that clients and the server core share.

| Verb | From | Carries | The reply |
| --- | --- | --- | --- |
| begin | a trainer | wanted ids | all served state, and those rows |
| push | a trainer | pushed values, their weight, wanted ids | when the rule says: new state and rows, or `norms` |
| totals | a trainer | the sums of all servers' `norms` | as for push |
| rest | a trainer | that it has no more data for now | once every trainer rests |
| leave | a trainer | that it will never push again | at once |
| pull | anyone | wanted ids | those rows, at once |
| join | a trainer's side line | a vector | its sum over the trainers that have data |
| load, dump | the driver | state, or some of a table | at once |
| status | the driver | whether, or at which step, trainers are to pause | progress, and the losses since the last |
| save | the driver | a `saving.Order`, and a number for its files | `saving`, or `saved` with a report in JSON |

A trainer numbers its pushes. A repeat of its last one is answered but not counted, and an older one is refused.
In a job that pairs, a push may bring the one before it, which is applied first and gets no answer of its own.
A begin, push or pull may be marked as one whose gradients and parameters travel as bfloat16: see `rounding`.
"""

from collections.abc import Mapping
from typing import Any

DRIVER = -1
SIDE_LINE = 1 << 20
"""Added to a rank, the peer through which a trainer talks in mid-step, while the last reply's tensors are in use."""

# A tensor's name is one of these, then a variable's.
VALUE, IDS, WANT, ROWS = "value/", "ids/", "want/", "rows/"
VECTOR = "vector"
EARLIER = "earlier/"  # before the names of the tensors and numbers of a pair's first push
# A ledger's name, one of these and a key name one of its `numbers` (in status and load) or `counts` (in status).
NUMBER, COUNT = "/number/", "/count/"


def under(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors whose names start with `prefix`, by variable."""
    return {name[len(prefix) :]: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def outside(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors whose names do not start with `prefix`."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
