"""The split of a Program into a trainer's block and a server's."""

from psfluid.passes.split.flat import without_outputs
from psfluid.passes.split.geo import split_geo
from psfluid.passes.split.plan import PEERS, Merge, Split
from psfluid.passes.split.sides import split

__all__ = ["PEERS", "Merge", "Split", "split", "split_geo", "without_outputs"]
