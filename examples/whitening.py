"""Train a whitening layer, x S^(−1/2), on handwritten digits, from S = I.

All eigenvalues of the identity are tied. Differentiating through `eigh` there loses every entry of
the gradient off the diagonal, without a NaN or a warning.
The data are those of Alpaydin and Kaynak (1998), as shipped with scikit-learn.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy.optimize import approx_fprime, minimize
from sklearn.datasets import load_digits

import tfgrads

MatrixFunction = Callable[[Callable[[tf.Tensor], tf.Tensor], tf.Tensor], tf.Tensor]


def features() -> np.ndarray:
    """Each digit's ink in a grid of 4 by 4 cells, standardized."""
    ink = load_digits().images.reshape(-1, 4, 2, 4, 2).sum((2, 4)).reshape(-1, 16)
    return (ink - ink.mean(0)) / ink.std(0)


def through_eigh(f: Callable[[tf.Tensor], tf.Tensor], a: tf.Tensor) -> tf.Tensor:
    w, v = tf.linalg.eigh((a + tf.transpose(a)) / 2)
    return v * f(w) @ tf.transpose(v)


def whiten(x: np.ndarray, log_s: tf.Tensor, matrix_function: MatrixFunction) -> tf.Tensor:
    """The weight is log S, which keeps S positive definite."""
    return x @ matrix_function(lambda w: tf.exp(-w / 2), log_s)


def loss_and_gradient(
    weights: np.ndarray, x: np.ndarray, matrix_function: MatrixFunction
) -> tuple[float, np.ndarray]:
    """The negative log likelihood, if the whitened features are standard normal."""
    log_s = tf.Variable(weights.reshape(x.shape[1], -1))
    with tf.GradientTape() as tape:
        y = whiten(x, log_s, matrix_function)
        loss = (tf.reduce_sum(y * y) / len(x) + tf.linalg.trace(log_s)) / 2
    return float(loss), tape.gradient(loss, log_s).numpy().ravel()


def gradients_at_the_start(x: np.ndarray) -> dict[str, np.ndarray]:
    start = np.zeros(x.shape[1] ** 2)
    with tfgrads.enabled(False):
        stock = loss_and_gradient(start, x, through_eigh)[1]

    def loss(weights: np.ndarray) -> float:
        log_s = weights.reshape(x.shape[1], -1)
        w, v = np.linalg.eigh((log_s + log_s.T) / 2)
        return (np.square(x @ v * np.exp(-w / 2)).sum() / len(x) + w.sum()) / 2

    return {
        "stock": stock,
        "tfgrads": loss_and_gradient(start, x, tfgrads.linalg.matrix_function)[1],
        "differences": approx_fprime(start, loss, 1e-7),
    }


def distance_from_white(x: np.ndarray, matrix_function: MatrixFunction) -> float:
    """After training, the largest entry of the output's covariance less the identity."""
    n = x.shape[1]
    fit = minimize(loss_and_gradient, np.zeros(n * n), (x, matrix_function), "L-BFGS-B", jac=True)
    y = whiten(x, tf.constant(fit.x.reshape(n, n)), matrix_function).numpy()
    return abs(y.T @ y / len(y) - np.eye(n)).max()


def main() -> None:
    np.set_printoptions(precision=4, suppress=True, sign=" ", floatmode="fixed")
    x = features()
    print("The first entries of the gradient at S = I, and its norm:")
    for name, gradient in gradients_at_the_start(x).items():
        print(f"  {name:12} {gradient[:6]}  {np.linalg.norm(gradient):.4f}")
    print("The largest error of the whitened covariance, after training:")
    with tfgrads.enabled(False):
        print(f"  {'stock':12} {distance_from_white(x, through_eigh):.4f}")
    print(f"  {'tfgrads':12} {distance_from_white(x, tfgrads.linalg.matrix_function):.4f}")


if __name__ == "__main__":
    main()
