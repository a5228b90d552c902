"""Linear regression on house prices: the smallest whole Program. Gradient descent arrives at least squares."""

import argparse
from pathlib import Path

import numpy as np

import psfluid as fluid
from psfluid import layers


def read(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Training and test rows, each 13 features and then the price."""
    rows = np.loadtxt(folder / "housing.data", "float32", encoding="utf-8-sig")
    cut = len(rows) * 4 // 5
    return rows[:cut], rows[cut:]


def generate() -> tuple[np.ndarray, np.ndarray]:
    """Prices that are linear in the features, but for noise."""
    random = np.random.default_rng(1)
    features = random.normal(size=(250, 13))
    rows = np.column_stack([features, features @ random.normal(size=13) + random.normal(20, 1, 250)]).astype("float32")
    return rows[:200], rows[200:]


def fit(train: np.ndarray, test: np.ndarray, steps: int = 500) -> float:
    """Train, and return the mean squared error on `test`."""
    fluid.default_startup_program().random_seed = 1
    features = fluid.data("features", [None, 13])
    price = fluid.data("price", [None, 1])
    loss = layers.mse_loss(layers.fc(features, 1), price)
    test_program = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.Momentum(0.05, momentum=0.9).minimize(loss)

    mean, deviation = train[:, :-1].mean(0), train[:, :-1].std(0)
    train_feed, test_feed = ({"features": (x[:, :-1] - mean) / deviation, "price": x[:, -1:]} for x in (train, test))
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    for _ in range(steps):
        exe.run(feed=train_feed)
    return exe.run(test_program, test_feed, [loss])[0].item()


def least_squares(train: np.ndarray, test: np.ndarray) -> float:
    """The mean squared error on `test` of the exact solution."""
    known, unknown = (np.column_stack([rows[:, :-1], np.ones(len(rows))]) for rows in (train, test))
    return np.mean((unknown @ np.linalg.lstsq(known, train[:, -1])[0] - test[:, -1]) ** 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds housing.data")
    folder = parser.parse_args().folder
    print(f"Reading {folder}" if folder else "No folder given: using generated data")
    train, test = read(folder) if folder else generate()
    print(f"least squares: {least_squares(train, test):.3f}")
    print(f"test MSE: {fit(train, test):.3f}")
