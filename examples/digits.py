"""Handwritten digits, read by two convolutions."""

import argparse
import gzip
from pathlib import Path

import numpy as np

import psfluid as fluid
from psfluid import layers

BATCH = 50


def read(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Training and test rows, each 784 pixels from 0 to 255 and then the digit."""

    def idx(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), "uint8", offset=header)

    train = np.loadtxt(folder / "mnist_5k.csv.gz", "uint8", delimiter=",", encoding="utf-8-sig")
    images, digits = idx("t10k-images-idx3-ubyte.gz", 16), idx("t10k-labels-idx1-ubyte.gz", 8)
    return train, np.column_stack([images.reshape(-1, 784), digits])


def generate() -> tuple[np.ndarray, np.ndarray]:
    """Ten patterns of blocks, under noise."""
    random = np.random.default_rng(1)
    patterns = np.kron(random.integers(2, size=(10, 7, 7)), np.full((4, 4), 128)).reshape(10, 784)
    digits = random.integers(10, size=300)
    rows = np.column_stack([patterns[digits] + random.integers(128, size=(300, 784)), digits])
    return rows[:200], rows[200:]


def feeds(rows: np.ndarray) -> list[dict[str, np.ndarray]]:
    """The rows, in batches."""
    return [
        {"image": batch[:, :-1].reshape(-1, 1, 28, 28).astype("float32") / 255, "digit": batch[:, -1:].astype("int64")}
        for batch in np.split(rows, range(BATCH, len(rows), BATCH))
    ]


def fit(train: np.ndarray, test: np.ndarray, epochs: int = 15) -> float:
    """Train, and return the accuracy on `test`."""
    fluid.default_startup_program().random_seed = fluid.default_main_program().random_seed = 1
    image = fluid.data("image", [None, 1, 28, 28])
    digit = fluid.data("digit", [None, 1], "int64")
    hidden = fluid.nets.simple_img_conv_pool(image, 16, filter_size=5, pool_size=2, pool_stride=2, act="relu")
    hidden = fluid.nets.simple_img_conv_pool(hidden, 32, filter_size=5, pool_size=2, pool_stride=2, act="relu")
    logits = layers.fc(layers.dropout(hidden, 0.3), 10)
    loss = layers.mean(layers.softmax_with_cross_entropy(logits, digit))
    guess = layers.argmax(logits, axis=1)
    test_program = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.Adam(layers.cosine_decay(0.005, len(train) // BATCH, epochs)).minimize(loss)

    exe, random = fluid.Executor(fluid.CPUPlace()), np.random.default_rng(1)
    exe.run(fluid.default_startup_program())
    for epoch in range(epochs):
        losses = []
        for feed in feeds(random.permutation(train)):
            feed["image"] = np.roll(feed["image"], random.integers(-1, 2, size=2), axis=(2, 3))  # a pixel off centre
            losses += exe.run(feed=feed, fetch_list=[loss])
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.3f}")
    guesses = np.concatenate([exe.run(test_program, feed, [guess])[0] for feed in feeds(test)])
    return np.mean(guesses == test[:, -1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds mnist_5k.csv.gz and the two t10k files")
    folder = parser.parse_args().folder
    print(f"Reading {folder}" if folder else "No folder given: using generated data")
    train, test = read(folder) if folder else generate()
    print(f"test accuracy: {fit(train, test):.4f}")
