"""Film ratings by matrix factorization, on two trainers and a parameter server."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import psfluid as fluid
from psfluid import layers

BATCH = 500


def read(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Training and test rows, each a user, a film and 1 to 5 stars."""
    train, test = (
        np.loadtxt(folder / name, "int64", usecols=(0, 1, 2), encoding="utf-8-sig") for name in ("u1.base", "u1.test")
    )
    return train, test


def generate() -> tuple[np.ndarray, np.ndarray]:
    """Ratings that follow from two hidden traits of each user and film."""
    random = np.random.default_rng(1)
    tastes, traits = random.normal(size=(2, 200, 2))
    users, films = random.integers(200, size=(2, 11_000))
    stars = np.clip(np.rint(3 + (tastes[users] * traits[films]).sum(1)), 1, 5)
    rows = np.column_stack([users, films, stars]).astype("int64")
    return rows[:10_000], rows[10_000:]


def feed_of(rows: np.ndarray) -> dict[str, np.ndarray]:
    """The rows, as one batch."""
    return {"user": rows[:, 0], "film": rows[:, 1], "stars": rows[:, 2:].astype("float32")}


def fit(train: np.ndarray, test: np.ndarray, epochs: int = 15) -> float:
    """Train, and return the root mean squared error on `test`."""
    fluid.default_startup_program().random_seed = 1
    stars = fluid.data("stars", [None, 1])
    # With no number of rows, an embedding is a hash table: ids need be neither small nor known in advance.
    user, film = (
        fluid.embedding(fluid.data(name, [None], "int64"), [None, 33], is_sparse=True) for name in ("user", "film")
    )
    match = layers.reduce_sum(user[:, 1:] * film[:, 1:], dim=1, keep_dim=True)
    guess = match + user[:, :1] + film[:, :1] + float(train[:, 2].mean())  # column 0 is a bias
    size = layers.reduce_sum(user * user + film * film, dim=1, keep_dim=True)
    loss = layers.mean(layers.square_error_cost(guess, stars) + 0.1 * size)
    error = layers.mse_loss(layers.clip(guess, 1.0, 5.0), stars)
    test_program = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.Adam(0.01).minimize(loss)

    def batches(rank: int, trainers: int, epoch: int) -> Iterator[dict[str, np.ndarray]]:
        share = np.random.default_rng(epoch).permutation(train)[rank::trainers]  # every trainer shuffles alike
        return map(feed_of, np.split(share, range(BATCH, len(share), BATCH)))

    print(fluid.train(loss, batches, epochs=epochs, trainers=2, pservers=1))
    return fluid.Executor().run(test_program, feed_of(test), [error])[0].item() ** 0.5


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds u1.base and u1.test")
    folder = parser.parse_args().folder
    print(f"Reading {folder}" if folder else "No folder given: using generated data")
    train, test = read(folder) if folder else generate()
    print(f"test RMSE: {fit(train, test):.4f}")
