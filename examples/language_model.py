"""Predicting the next word, with a recurrent step written in a DynamicRNN."""

import argparse
import random
from pathlib import Path

import numpy as np

import psfluid as fluid
from psfluid import layers

Sentences = list[list[str]]


def read(folder: Path) -> tuple[Sentences, Sentences]:
    """Training and test sentences. The corpus's small validation file serves for training."""
    texts = ((folder / name).read_text("utf-8-sig") for name in ("ptb.valid.txt", "ptb.test.txt"))
    train, test = ([line.split() for line in text.splitlines() if line.strip()] for text in texts)
    return train, test


def generate() -> tuple[Sentences, Sentences]:
    """Stretches of the alphabet."""
    draw = random.Random(1)
    starts = draw.choices(range(20), k=600)
    sentences = [list("abcdefghijklmnopqrstuvwxyz"[start : start + draw.randint(4, 7)]) for start in starts]
    return sentences[:500], sentences[500:]


def network(words: fluid.Variable, vocabulary: int, width: int = 64) -> fluid.Variable:
    """For each word, the logits of the next."""
    vectors = layers.embedding(words, [vocabulary, width], is_sparse=True, param_attr=fluid.initializer.Normal(0, 0.5))
    rnn = layers.DynamicRNN()
    with rnn.block():  # runs once for each position, on the sentences that are that long
        vector, state = rnn.step_input(vectors), rnn.memory(shape=[width])
        gate = layers.fc([vector, state], width, act="sigmoid")
        proposal = layers.fc([vector, state], width, act="tanh")
        new_state = state + gate * (proposal - state)
        rnn.update_memory(state, new_state)
        rnn.output(new_state)
    return layers.fc(layers.dropout(rnn(), 0.3), vocabulary)


def fit(train: Sentences, test: Sentences, epochs: int = 4) -> float:
    """Train, and return the perplexity on `test`."""
    known = sorted({"<eos>", "<unk>"}.union(*train))
    ids = {word: number for number, word in enumerate(known)}

    fluid.default_startup_program().random_seed = fluid.default_main_program().random_seed = 1
    words = fluid.data("words", [None, 1], "int64", lod_level=1)
    following = fluid.data("following", [None, 1], "int64", lod_level=1)
    surprise = layers.softmax_with_cross_entropy(network(words, len(ids)), following)
    loss, total = layers.mean(surprise), layers.reduce_sum(surprise)
    test_program = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.Adam(0.01, grad_clip=fluid.clip.GradientClipByGlobalNorm(1.0)).minimize(loss)

    exe, feeder = fluid.Executor(fluid.CPUPlace()), fluid.DataFeeder([words, following])
    exe.run(fluid.default_startup_program())

    def perplexity(program: fluid.Program, sentences: Sentences) -> float:
        """Run `program` over the sentences. The end of each counts as a word."""
        rows = [[ids.get(word, ids["<unk>"]) for word in ["<eos>", *sentence, "<eos>"]] for sentence in sentences]
        batches = fluid.io.batch(lambda: ((row[:-1], row[1:]) for row in rows), 20)
        totals = [exe.run(program, feeder.feed(batch), [total]) for batch in batches()]
        return np.exp(np.sum(totals) / sum(len(row) - 1 for row in rows))

    for epoch in range(epochs):
        shuffled = random.Random(epoch).sample(train, len(train))
        print(f"epoch {epoch + 1}: perplexity {perplexity(fluid.default_main_program(), shuffled):.1f}")
    return perplexity(test_program, test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds ptb.valid.txt and ptb.test.txt")
    folder = parser.parse_args().folder
    print(f"Reading {folder}" if folder else "No folder given: using generated data")
    train, test = read(folder) if folder else generate()
    print(f"test perplexity: {fit(train, test):.1f}")
