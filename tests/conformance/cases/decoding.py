"""Beam search, on LoD and on padded batches."""

import numpy as np
from kit import F, I, V, case, floats, flow, ints, layer, lod_tensor, start, unpack

GROUPED = [[2, 3, 2], [1, 1, 2, 0, 1, 1, 1]]
PREFIXES = V([[1], [2], [0], [3], [4], [0], [0]], lod=GROUPED)


def search(name, beam_size, with_ids=True, scores=None, **options):
    def build(L, pre_ids, pre_scores, ids, scores):
        ids = ids if with_ids else None
        return L.beam_search(pre_ids, pre_scores, ids, scores, beam_size, 0, return_parent_idx=True, **options)

    scores = scores or F(7, 4, lo=0.1, lod=GROUPED)
    flow(name, build, None, pre_ids=PREFIXES, pre_scores=F(7, 1, lod=GROUPED), ids=I(9, 7, 4), scores=scores)


search("beam_search", 3)
search("beam_search_wider_than_the_candidates", 9)
search("beam_search_on_chances", 2, with_ids=False, is_accumulated=False)
search("beam_search_at_level_1", 2, level=1)
search("beam_search_ties", 5, with_ids=False, scores=V(1 + ints("ties", 2, 7, 4), "float32", lod=GROUPED))
layer("gather_tree", lambda L, ids, parents: L.gather_tree(ids, parents), ids=I(9, 5, 2, 3), parents=I(3, 5, 2, 3))


def translate(fluid, end_id, beam_size, by_parent):
    """A loop that follows each prefix's state by its LoD, or `by_parent` index."""
    L = fluid.layers
    context = fluid.data("context", [-1, 4])
    first_ids, first_scores = fluid.data("ids", [-1, 1], "int64", 2), fluid.data("scores", [-1, 1], "float32", 2)
    step, limit = L.zeros([1], "int64"), L.fill_constant([1], "int64", 7)
    states, ids, scores = (L.array_write(x, step) for x in (context, first_ids, first_scores))
    running = L.less_than(step, limit)
    with L.While(running).block():
        state, pre_ids, pre_scores = (L.array_read(array, step) for array in (states, ids, scores))
        state = state if by_parent else L.sequence_expand(state, pre_scores)
        state = L.fc([state, L.embedding(pre_ids, [6, 3])], 4, act="tanh")
        chances, words = L.topk(L.fc(L.lod_reset(state, pre_scores), 6, act="softmax"), beam_size)
        totals = L.elementwise_add(L.log(chances), L.reshape(pre_scores, [-1]), axis=0)
        chosen, chosen_scores, parents = L.beam_search(
            pre_ids, pre_scores, words, L.lod_reset(totals, pre_scores), beam_size, end_id, return_parent_idx=True
        )
        L.increment(step)
        L.array_write(L.gather(state, parents) if by_parent else state, step, states)
        L.array_write(chosen, step, ids)
        L.array_write(chosen_scores, step, scores)
        L.logical_and(L.less_than(step, limit), L.logical_not(L.is_empty(chosen)), out=running)
    outs = L.beam_search_decode(ids, scores, beam_size, end_id)
    lod = [[1] * 5] * 2
    feed = {
        "context": 2 * floats("context", 5, 4),
        "ids": lod_tensor(fluid, np.zeros((5, 1), "int64"), lod),
        "scores": lod_tensor(fluid, np.zeros((5, 1), "float32"), lod),
    }
    sentences, values = start(fluid, 1.5).run(feed=feed, fetch_list=list(outs), return_numpy=False)
    return {**unpack("ids", sentences), **unpack("scores", values)}


for settings in [(1, 2, False), (2, 3, False), (3, 2, True), (4, 3, True), (5, 1, False)]:
    case(lambda fluid, settings=settings: translate(fluid, *settings), "translate_{}_{}_{}".format(*settings))


def beams(fluid, cell, first, end_token, **options):
    L = fluid.layers
    decoder = L.BeamSearchDecoder(
        cell,
        0,
        end_token,
        3,
        lambda ids: 4 * fluid.embedding(ids, [6, 3], param_attr="table"),
        lambda x: 6 * L.fc(x, 6, num_flatten_dims=2, bias_attr=False),
    )
    ids, states, lengths = L.dynamic_decode(decoder, first, return_length=True, **options)
    cell_states = states.cell_states if isinstance(first, list) else [states.cell_states]
    return [ids, lengths, states.log_probs, L.cast(states.finished, "int64"), states.lengths, *cell_states]


def gru_beams(end_token, **options):
    return lambda fluid, h: beams(fluid, fluid.layers.GRUCell(4), h, end_token, max_step_num=6, **options)


def lstm_beams(fluid, h, c):
    return beams(fluid, fluid.layers.LSTMCell(4), [h, c], 2, max_step_num=4, output_time_major=True)


def attending_beams(fluid, h, memory):
    L = fluid.layers

    class Cell(L.RNNCell):
        def call(self, inputs, states, memory):
            weights = L.softmax(L.matmul(L.unsqueeze(states, [1]), memory, transpose_y=True))
            hidden = L.fc([inputs, L.squeeze(L.matmul(weights, memory), [1])], 4, act="tanh")
            return hidden, hidden

    return beams(fluid, Cell(), h, 1, max_step_num=3, memory=L.BeamSearchDecoder.tile_beam_merge_with_batch(memory, 3))


def own_decoder(impute_finished):
    def build(L, h, stops):
        class Countdown(L.Decoder):
            def initialize(self, inits):
                return inits * 2, {"h": inits}, L.less_than(stops, L.zeros_like(stops))

            def step(self, time, inputs, states):
                hidden = L.fc([inputs, states["h"]], 2, act="tanh")
                return [hidden], {"h": hidden}, inputs * 0.5, L.less_equal(stops, L.zeros_like(stops) + time)

        outputs, states, lengths = L.dynamic_decode(Countdown(), h, impute_finished=impute_finished, return_length=True)
        return outputs[0], states["h"], lengths

    return build


for token in range(1, 6):
    flow(f"gru_beams_ending_in_{token}", gru_beams(token), None, h=F(3, 4))
flow("gru_beams_imputed", gru_beams(3, impute_finished=True), None, h=F(3, 4))
flow("lstm_beams", lstm_beams, None, h=F(2, 4), c=F(2, 4))
flow("attending_beams", attending_beams, None, h=F(2, 4), memory=F(2, 5, 4))
flow("own_decoder", own_decoder(False), None, h=F(3, 2), stops=V([1, 3, 0]))
flow("own_decoder_imputed", own_decoder(True), None, h=F(3, 2), stops=V([1, 3, 0]))
