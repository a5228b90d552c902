"""Generating sequences: beam search on LoD in a loop of your own, or on padded batches with `dynamic_decode`."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from psfluid.api import nested
from psfluid.api.layer import emit
from psfluid.api.layers.control import While
from psfluid.api.layers.indexing import gather, topk
from psfluid.api.layers.layout import expand, reshape, transpose, unsqueeze
from psfluid.api.layers.tensor_arrays import array_write, create_array, tensor_array_to_tensor
from psfluid.api.layers.tensors import assign, cast, fill_constant, fill_constant_batch_size_like, zeros_like
from psfluid.api.sub_blocks import adding_to, parent_of, variable
from psfluid.api.variable import Variable

__all__ = ["BeamSearchDecoder", "Decoder", "beam_search", "beam_search_decode", "dynamic_decode", "gather_tree"]

_NEVER = -1e9
"""The log of the chance of what must not be chosen. It is finite, so that a mask can multiply it by 0."""


def beam_search(
    pre_ids: Variable,
    pre_scores: Variable,
    ids: Variable | None,
    scores: Variable,
    beam_size: int,
    end_id: int,
    level: int = 0,
    is_accumulated: bool = True,
    name: str | None = None,
    return_parent_idx: bool = False,
) -> tuple[Variable, ...]:
    """One step: the ids and scores of each source's `beam_size` best candidates, and if asked the prefix of each.

    `scores` has a row for each prefix, and a LoD that groups them by source. Without `ids`, a column is an id. Unless
    `is_accumulated`, the scores are chances, whose logs are added to `pre_scores`.
    """
    attrs: dict[str, Any] = {"beam_size": beam_size, "end_id": end_id, "level": level, "is_accumulated": is_accumulated}
    selected = emit("beam_search", pre_ids, pre_scores, ids, scores, name=name, **attrs)
    return selected if return_parent_idx else selected[:2]


def beam_search_decode(
    ids: Variable, scores: Variable, beam_size: int, end_id: int, name: str | None = None
) -> tuple[Variable, Variable]:
    """Each source's sentences, best first, and the score at each word, from arrays of what `beam_search` gave."""
    return emit("beam_search_decode", ids, scores, beam_size=beam_size, end_id=end_id, name=name)


def gather_tree(ids: Variable, parents: Variable) -> Variable:
    """The sentence that ends in each beam, from each step's ids and the beams they extend: [steps, batch, beams]."""
    return emit("gather_tree", ids, parents)


class Decoder:
    """What `dynamic_decode` runs. Inputs, states and outputs may each be a nest of Variables."""

    def initialize(self, inits: Any) -> tuple[Any, Any, Variable]:
        """The first inputs and states, and which sequences have already finished."""
        raise NotImplementedError(f"{type(self).__name__} must define initialize")

    def step(self, time: Variable, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any, Any, Variable]:
        """This step's outputs, the next states and inputs, and which sequences have finished."""
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def finalize(self, outputs: Any, final_states: Any, sequence_lengths: Variable) -> tuple[Any, Any]:
        """The outputs and states to return, given those of all steps, time first. A subclass may leave it out."""
        raise NotImplementedError(f"{type(self).__name__} does not define finalize")


def _either(mask: Variable, true: Variable, false: Variable) -> Variable:
    """`true` where `mask`, which spans their first axes, holds, and `false` elsewhere."""
    if true.dtype.kind == "b":
        return cast(_either(mask, cast(true, "int32"), cast(false, "int32")), "bool")
    weight = cast(mask, true.dtype)
    return emit("elementwise_mul", true, weight, axis=0) + emit("elementwise_mul", false, 1 - weight, axis=0)


def _repeated(x: Variable, beam_size: int) -> Variable:
    return expand(unsqueeze(variable(x, "a state"), [1]), [1, beam_size, *[1] * (len(x.shape) - 1)])


def _lengths_from(x: Variable, axis: int) -> list[Any]:
    """The lengths of the axes from `axis` on, with a Variable for each that is not yet known."""
    return [emit("shape", x)[i] if length < 0 else length for i, length in enumerate(x.shape[axis:], axis)]


def _merged(x: Variable) -> Variable:
    return reshape(x, [-1, *_lengths_from(x, 2)])


class BeamSearchDecoder(Decoder):
    """Beam search over a cell, which sees a batch of `beam_size` rows for each example.

    `embedding_fn` makes the cell's inputs from [batch, beams] ids, and `output_fn` logits from its outputs.
    """

    class OutputWrapper(NamedTuple):
        scores: Variable
        predicted_ids: Variable
        parent_ids: Variable

    class StateWrapper(NamedTuple):
        cell_states: Any
        log_probs: Variable
        finished: Variable
        lengths: Variable

    def __init__(
        self,
        cell: Any,
        start_token: int,
        end_token: int,
        beam_size: int,
        embedding_fn: Callable[[Variable], Any] | None = None,
        output_fn: Callable[[Any], Variable] | None = None,
    ) -> None:
        self.cell, self.embedding_fn, self.output_fn = cell, embedding_fn, output_fn
        self.start_token, self.end_token, self.beam_size = start_token, end_token, beam_size

    @staticmethod
    def tile_beam_merge_with_batch(x: Variable, beam_size: int) -> Variable:
        """Each row of `x`, `beam_size` times: for what the cell reads from outside, such as an encoder's output."""
        return _merged(_repeated(x, beam_size))

    # Subclasses that were written for Fluid call or replace these four, and `_beam_search_step`.

    def _expand_to_beam_size(self, x: Variable) -> Variable:
        return _repeated(x, self.beam_size)

    def _merge_batch_beams(self, x: Variable) -> Variable:
        return _merged(x)

    def _split_batch_beams(self, x: Variable) -> Variable:
        return reshape(x, [-1, self.beam_size, *_lengths_from(x, 1)])

    def _gather(self, x: Variable, indices: Variable, batch_size: Variable | None = None) -> Variable:
        firsts = emit("cumsum", zeros_like(indices) + self.beam_size, axis=0, exclusive=True)
        rows = gather(_merged(x), reshape(firsts + indices, [-1]))
        return reshape(rows, [-1, self.beam_size, *_lengths_from(x, 2)])

    def _inputs(self, ids: Variable) -> Any:
        return self.embedding_fn(ids) if self.embedding_fn else ids

    def initialize(self, initial_cell_states: Any) -> tuple[Any, StateWrapper, Variable]:
        like = variable(nested.flatten(initial_cell_states)[0], "a state")

        def filled(dtype: str, value: float) -> Variable:
            return fill_constant_batch_size_like(like, [-1, self.beam_size], dtype, value)

        # The beams start alike, so only the first may be extended.
        log_probs = filled("float32", 0) + assign(np.array([0, *[_NEVER] * (self.beam_size - 1)], "float32"))
        cell_states, finished = nested.map_structure(self._expand_to_beam_size, initial_cell_states), filled("bool", 0)
        states = self.StateWrapper(cell_states, log_probs, finished, filled("int64", 0))
        return self._inputs(filled("int64", self.start_token)), states, finished

    def step(self, time: Variable, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any, Any, Variable]:
        merged = nested.map_structure(self._merge_batch_beams, [inputs, states.cell_states])
        outputs, cell_states = nested.map_structure(self._split_batch_beams, self.cell(*merged, **kwargs))
        logits = self.output_fn(outputs) if self.output_fn else outputs
        chosen, states = self._beam_search_step(time, logits, cell_states, states)
        return chosen, states, self._inputs(chosen.predicted_ids), states.finished

    def _beam_search_step(
        self, time: Variable, logits: Variable, next_cell_states: Any, beam_state: StateWrapper
    ) -> tuple[OutputWrapper, StateWrapper]:
        words = logits.shape[-1]
        if not 0 <= self.end_token < words:
            raise ValueError(f"the logits, {logits.desc.type}, need a known last length above end_token")
        only_end = np.where(np.arange(words) == self.end_token, 0, _NEVER).astype(logits.dtype)
        steps = _either(beam_state.finished, zeros_like(logits) + assign(only_end), emit("log_softmax", logits))
        totals = emit("elementwise_add", steps, cast(beam_state.log_probs, logits.dtype), axis=0)
        scores, best = topk(reshape(totals, [-1, self.beam_size * words]), self.beam_size)
        parents, ids = best // words, best % words
        cell_states, finished, lengths = nested.map_structure(
            lambda x: self._gather(x, parents), [next_cell_states, beam_state.finished, beam_state.lengths]
        )
        lengths = lengths + cast(emit("logical_not", finished), "int64")
        finished = emit("logical_or", finished, ids == self.end_token)
        return self.OutputWrapper(scores, ids, parents), self.StateWrapper(cell_states, scores, finished, lengths)

    def finalize(self, outputs: Any, final_states: Any, sequence_lengths: Variable) -> tuple[Any, Any]:
        return gather_tree(outputs.predicted_ids, outputs.parent_ids), final_states


def dynamic_decode(
    decoder: Decoder,
    inits: Any = None,
    max_step_num: int | None = None,
    output_time_major: bool = False,
    impute_finished: bool = False,
    is_test: bool = False,
    return_length: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Step `decoder` until every sequence has finished, or `max_step_num + 1` times. Returns outputs and last states.

    With `impute_finished`, a finished sequence's states stand still. As in Fluid, a place in the batch stays finished,
    and its length stops, even if another beam moves into it: a beam's own length is in its states.
    """

    def any_going() -> Variable:
        return emit("reduce_max", cast(emit("logical_not", finished), "int32"), reduce_all=True) > 0

    # Steps are kept only where a gradient reads them, so `is_test` has nothing to save.
    inputs, states, finished = nested.map_structure(assign, decoder.initialize(inits))
    time, lengths, running = fill_constant([1], "int64", 0), zeros_like(cast(finished, "int64")), any_going()
    with While(running).block() as body:
        olds = nested.flatten([inputs, states])
        given = nested.pack_as([inputs, states], olds)  # a step may change the lists that it is given
        outputs, next_states, next_inputs, ended = decoder.step(time, *given, **kwargs)
        news = nested.flatten([next_inputs, next_states])
        nested.require_alike([inputs, states], [next_inputs, next_states], "a decoder's first and next values")
        if impute_finished:
            first = len(nested.flatten(inputs))
            news[first:] = [_either(finished, old, new) for old, new in zip(olds[first:], news[first:], strict=True)]
        with adding_to(parent_of(body)):
            arrays = nested.map_structure(lambda x: create_array(x.dtype), outputs)
        for output, array in zip(nested.flatten(outputs), nested.flatten(arrays), strict=True):
            array_write(output, time, array)
        news += [emit("logical_or", finished, ended), lengths + cast(emit("logical_not", finished), "int64"), time + 1]
        # Every new value is read before any is assigned, since a step may return its arguments in another order.
        for old, new in zip([*olds, finished, lengths, time], list(map(assign, news)), strict=True):
            assign(new, old)
        assign(any_going() if max_step_num is None else emit("logical_and", any_going(), time <= max_step_num), running)
    outputs = nested.map_structure(lambda array: tensor_array_to_tensor(array, 0, use_stack=True)[0], arrays)
    with contextlib.suppress(NotImplementedError):
        outputs, states = decoder.finalize(outputs, states, lengths)
    if not output_time_major:
        outputs = nested.map_structure(lambda x: transpose(x, [1, 0, *range(2, len(x.shape))]), outputs)
    return (outputs, states, lengths) if return_length else (outputs, states)
