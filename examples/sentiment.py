"""Whether a sentence praises a film, by a GRU in each direction. Sentences lie end to end, with no padding."""

import argparse
import random
from pathlib import Path

import numpy as np

import psfluid as fluid
from psfluid import layers

BATCH = 50
Samples = list[tuple[list[str], int]]  # a sentence's words, and 1 if it praises


def read(folder: Path) -> tuple[Samples, Samples]:
    """Training and test samples. Every tenth line of each file is for the test."""
    train: Samples = []
    test: Samples = []
    for label, name in enumerate(["rt-polarity.neg", "rt-polarity.pos"]):
        with open(folder / name, encoding="utf-8-sig") as lines:
            for number, words in enumerate(filter(None, map(str.split, lines)), 1):
                (train if number % 10 else test).append((words, label))
    return train, test


def generate() -> tuple[Samples, Samples]:
    """Sentences in which one word gives the verdict."""
    draw, samples = random.Random(1), []
    for label in [0, 1] * 400:
        words = draw.choices(["the", "a", "film", "plot", "cast", "is", "and", "quite"], k=draw.randint(2, 10))
        words.insert(draw.randrange(len(words)), draw.choice(["fine", "witty"] if label else ["dull", "trite"]))
        samples.append((words, label))
    return samples[:700], samples[700:]


def network(words: fluid.Variable, vocabulary: int, width: int = 64) -> fluid.Variable:
    """Two logits for each sentence."""
    vectors = layers.embedding(words, [vocabulary, width], is_sparse=True)
    present = layers.dropout(layers.ones_like(vectors[:, :1]), 0.4)  # hiding whole words delays overfitting
    vectors = layers.dropout(vectors * present, 0.5)
    states = [layers.dynamic_gru(layers.fc(vectors, 3 * width), width, is_reverse=back) for back in (False, True)]
    summary = layers.sequence_pool(layers.concat(states, axis=1), "average")
    return layers.fc(layers.dropout(summary, 0.5), 2)


def fit(train: Samples, test: Samples, epochs: int = 5) -> float:
    """Train, and return the accuracy on `test`."""
    known = sorted({word for sentence, _ in train for word in sentence})
    ids = {word: number for number, word in enumerate(known, 1)}  # 0 is any other word

    fluid.default_startup_program().random_seed = fluid.default_main_program().random_seed = 1
    words = fluid.data("words", [None, 1], "int64", lod_level=1)
    label = fluid.data("label", [None, 1], "int64")
    logits = network(words, len(ids) + 1)
    loss = layers.mean(layers.softmax_with_cross_entropy(logits, label))
    accuracy = layers.accuracy(logits, label)
    test_program = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.Adam(layers.cosine_decay(0.002, len(train) // BATCH, epochs)).minimize(loss)

    def numbered(samples: Samples) -> list[tuple[list[int], int]]:
        return [([ids.get(word, 0) for word in sentence], praises) for sentence, praises in samples]

    exe, feeder = fluid.Executor(fluid.CPUPlace()), fluid.DataFeeder([words, label])
    exe.run(fluid.default_startup_program())
    random.seed(1)
    batches = fluid.io.batch(fluid.io.shuffle(lambda: numbered(train), len(train)), BATCH)
    for epoch in range(epochs):
        losses = [exe.run(feed=feeder.feed(batch), fetch_list=[loss]) for batch in batches()]
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.3f}")
    return exe.run(test_program, feeder.feed(numbered(test)), [accuracy])[0].item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds rt-polarity.pos and rt-polarity.neg")
    folder = parser.parse_args().folder
    print(f"Reading {folder}" if folder else "No folder given: using generated data")
    train, test = read(folder) if folder else generate()
    print(f"test accuracy: {fit(train, test):.4f}")
