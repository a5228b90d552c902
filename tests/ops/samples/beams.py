import psfluid as fluid
from support.samples import floats, ints, sample, scenario, values

L = fluid.layers
LOD = [[1, 2], [1, 1, 1]]


def decoded(ids, scores, candidates):
    first, second = (L.fill_constant([1], "int64", step) for step in (0, 1))
    chosen = L.beam_search(ids, scores, None, candidates, beam_size=2, end_id=0, return_parent_idx=True)
    arrays = [
        L.array_write(new, second, L.array_write(old, first)) for old, new in [(ids, chosen[0]), (scores, chosen[1])]
    ]
    return chosen, L.beam_search_decode(*arrays, beam_size=2, end_id=0)


scenario(
    "beam_search",
    decoded,
    values([[1], [0], [2]], lod=LOD),
    floats(3, 1, lod=LOD, grad=False),
    floats(3, 4, lod=LOD, grad=False),
)
sample("gather_tree", ints(9, 4, 2, 3), ints(3, 4, 2, 3))
