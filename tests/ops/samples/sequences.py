from psfluid.api.layer import emit
from support.samples import floats, ints, sample, scenario, values

GAPS, NESTED = [[2, 0, 4, 0]], [[2, 0, 2], [2, 0, 1, 3]]

for kind in ("SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"):
    sample("sequence_pool", floats(6, 2, 2, lod=NESTED), pooltype=kind, pad_value=0.5)
sample("sequence_softmax", floats(6, 1, lod=NESTED))
sample("sequence_expand", floats(4, 2), floats(6, 1, lod=GAPS))
sample("sequence_expand", floats(5, 2, lod=[[3, 1, 1]]), floats(6, 1, lod=NESTED), ref_level=0)
sample("sequence_expand_as", floats(4, 2), floats(6, 1, lod=GAPS))
sample("sequence_tile", floats(4, 2, lod=[[1, 1, 2, 0]]), floats(6, 1, lod=GAPS))
sample("sequence_reverse", floats(6, 2, lod=NESTED))
sample("sequence_slice", floats(6, 2, lod=GAPS), values([[1], [0], [1], [0]]), values([[1], [0], [2], [0]]))
sample("sequence_erase", ints(3, 6, 1, lod=GAPS), tokens=[1])
sample("sequence_concat", [floats(6, 2, lod=NESTED), floats(3, 2, lod=[[1, 1, 0], [1, 2]])])
sample("sequence_pad", floats(6, 2, lod=GAPS), floats(1))
sample("sequence_pad", floats(6, 2, lod=GAPS), floats(2), padded_length=5)
sample("sequence_unpad", floats(3, 4, 2), values([2, 0, 4]))
sample("sequence_unpad", floats(3, 4), values([2, 0, 4]))
sample("sequence_mask", values([2, 0, 3]))
sample("sequence_mask", values([2, 0, 3]), values([4], "int32"), out_dtype="float32")
sample("lod_reset", floats(6, 2), floats(6, 1, lod=NESTED))
sample("lod_reset", floats(6, 2), values([0, 1, 6], "int32"))
sample("sequence_reshape", floats(6, 2, lod=GAPS), new_dim=4)
sample("sequence_conv", floats(6, 2, lod=NESTED), floats(6, 3, fixed=True), context_length=3, context_start=-1)
sample("sequence_conv", floats(6, 2, lod=NESTED), floats(4, 3, fixed=True), context_length=2, context_start=1)
sample("sequence_enumerate", ints(9, 6, 1, lod=GAPS), win_size=3, pad_value=9)

sample("lstm_unit", floats(3, 8), floats(3, 2), forget_bias=1.0)
scenario("lstm_unit", lambda x, c: emit("lstm_unit", x, c)[1], floats(3, 8), floats(3, 2))
LSTM = floats(6, 8, lod=NESTED), floats(4, 2), floats(4, 2), floats(2, 8, fixed=True), floats(1, 14, fixed=True)
for outputs in (slice(1), slice(1, 2), slice(2)):
    scenario("lstm", lambda *inputs, outputs=outputs: emit("lstm", *inputs)[outputs], *LSTM)
UNUSUAL = {"gate_activation": "tanh", "cell_activation": "identity", "candidate_activation": "relu", "is_reverse": True}
scenario("lstm", lambda *inputs: emit("lstm", *inputs, **UNUSUAL)[:2], *LSTM)
scenario(
    "lstm",
    lambda *inputs: emit("lstm", *inputs, use_peepholes=False)[:2],
    *(floats(6, 8, lod=GAPS), None, None, floats(2, 8, fixed=True), floats(1, 8, fixed=True)),
)
WEIGHT, BIAS = floats(2, 6, fixed=True), floats(1, 6, fixed=True)
sample("gru_unit", floats(3, 6), floats(3, 2), WEIGHT, BIAS)
sample("gru_unit", floats(3, 6), floats(3, 2), WEIGHT, origin_mode=True, activation=3, gate_activation=0)
scenario("gru_unit", lambda *inputs: emit("gru_unit", *inputs)[1], floats(3, 6), floats(3, 2), WEIGHT)
scenario("gru", lambda *inputs: emit("gru", *inputs)[0], floats(6, 6, lod=NESTED), None, WEIGHT)
scenario(
    "gru",
    lambda *inputs: emit("gru", *inputs, is_reverse=True, origin_mode=True, activation="relu")[0],
    *(floats(6, 6, lod=NESTED), floats(4, 2), WEIGHT, BIAS),
)

for type in ("linear_chain_crf", "crf_decoding"):
    sample(type, floats(6, 3, lod=NESTED), floats(5, 3, fixed=True), ints(3, 6, 1, lod=NESTED))
    sample(type, floats(3, 4, 3), floats(5, 3, fixed=True), ints(3, 3, 4), values([3, 0, 4]))
sample("chunk_eval", ints(5, 6, 1, lod=GAPS), ints(5, 6, 1, lod=GAPS), num_chunk_types=2)
sample("edit_distance", ints(3, 6, 1, lod=GAPS), ints(3, 6, 1, lod=NESTED))
