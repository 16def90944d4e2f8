"""Fit a Matérn-1/2 Gaussian process to the diabetes data by marginal likelihood.

Each point is at distance 0 from itself, where the square root's slope is infinite.
The data are those of Efron, Hastie, Johnstone and Tibshirani (2004), as shipped with scikit-learn.
"""

import numpy as np
import tensorflow as tf
from scipy.optimize import minimize
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

LOG_BOUNDS = np.log([1e-5, 1e5])


def standardized_data() -> tuple[np.ndarray, np.ndarray]:
    x, y = load_diabetes(return_X_y=True)
    return (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()


def log_marginal_likelihood(log_parameters: tf.Tensor, x: np.ndarray, y: np.ndarray) -> tf.Tensor:
    """The parameters are the signal's variance, a length scale per feature and the noise's."""
    parameters = tf.exp(log_parameters)
    signal, lengths, noise = parameters[0], parameters[1:-1], parameters[-1]
    scaled = x / lengths
    distances = tf.sqrt(tf.reduce_sum(tf.square(scaled[:, None] - scaled[None]), axis=-1))
    covariance = signal * tf.exp(-distances) + noise * tf.eye(len(y), dtype=tf.float64)
    root = tf.linalg.cholesky(covariance)
    whitened = tf.linalg.triangular_solve(root, y[:, None])
    log_determinant = 2 * tf.reduce_sum(tf.math.log(tf.linalg.diag_part(root)))
    return -(tf.reduce_sum(tf.square(whitened)) + log_determinant + len(y) * np.log(2 * np.pi)) / 2


def loss_and_gradient(
    log_parameters: np.ndarray, x: np.ndarray, y: np.ndarray
) -> tuple[float, np.ndarray]:
    variable = tf.Variable(log_parameters)
    with tf.GradientTape() as tape:
        loss = -log_marginal_likelihood(variable, x, y)
    return float(loss), tape.gradient(loss, variable).numpy()


def reference_model(features: int, **options) -> GaussianProcessRegressor:
    matern = kernels.Matern(np.ones(features), nu=0.5)
    kernel = kernels.ConstantKernel() * matern + kernels.WhiteKernel()
    return GaussianProcessRegressor(kernel, alpha=0, **options)


def main() -> None:
    np.set_printoptions(precision=3, suppress=True, linewidth=120)
    x, y = standardized_data()
    start = np.zeros(x.shape[1] + 2)
    _, gradient = loss_and_gradient(start, x, y)
    print("Gradient at the start:", gradient)
    if not np.isfinite(gradient).all():
        print("The gradient is not finite, so the fit cannot start.")
        return

    bounds = [LOG_BOUNDS] * len(start)
    fit = minimize(loss_and_gradient, start, (x, y), "L-BFGS-B", jac=True, bounds=bounds)
    reference = reference_model(x.shape[1]).fit(x, y)
    print(f"Converged in {fit.nit} steps." if fit.success else f"Stopped: {fit.message}")
    for name, likelihood, log_parameters in (
        ("TensorFlow", -fit.fun, fit.x),
        ("scikit-learn", reference.log_marginal_likelihood_value_, reference.kernel_.theta),
    ):
        relevance = np.exp(-log_parameters[1:-1])
        print(f"{name:12}  log likelihood {likelihood:.4f}  inverse length scales {relevance}")


if __name__ == "__main__":
    main()
