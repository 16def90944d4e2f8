"""What to do about a step whose gradient is not finite, or missing."""

import numpy as np

from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.setting import is_absorbing
from tfgrads._switch import is_enabled, registered_ops

ABSORBED = "none is needed for a dropped branch, a kink, or an overflow under a bounded function."
ABSORBED_BY_KERNEL = (
    "under jit_compile this gradient is NaN; import tfgrads.register, or mask the op's input too."
)
NO_RULE = "give it a rule with tfgrads.custom_gradient, or wrap it in tf.stop_gradient."

_RUNAWAY = 1e12
_SURROGATE = "use a smooth function here, or give it a surrogate rule with tfgrads.custom_gradient."
_FOR_CUTS = {
    "OneHot": "choose the values with tf.where on a boolean tf.one_hot.",
    "ParameterizedTruncatedNormal": "use tfgrads.random.truncated_normal, or the stateless op.",
    "PyFunc": "use tf.py_function, or give the call a tfgrads.custom_gradient.",
    "RandomShuffle": "use tf.gather with shuffled indices.",
}
_FOR_OPS = {
    "Sqrt": "keep its input positive, or use tfgrads.sqrt_with_finite_grads where it can be 0.",
    "Rsqrt": "keep its input positive, for example by adding a small constant.",
    "Log Log1p": (
        "keep its input inside the domain, or stay in log space with tf.nn.log_softmax, "
        "tf.math.log_sigmoid or tf.math.xlogy."
    ),
    "RealDiv Div Reciprocal Inv": "keep the divisor away from 0, or use tf.math.divide_no_nan.",
    "Exp Expm1": "stay in log space, with tf.reduce_logsumexp or tf.math.softplus.",
    "Pow": "keep the base positive where the exponent is fractional or below 1.",
    "Acos Asin Atanh Erfinv": "keep its input strictly between -1 and 1.",
    "Acosh": "keep its input above 1.",
    "Softmax LogSoftmax": "leave an entry of each row unmasked, or mask with a finite number.",
    "Cholesky MatrixInverse MatrixSolve": "add a small multiple of the identity to the matrix.",
    "Svd SelfAdjointEigV2 Eig": "repeated values have no derivative; perturb the matrix.",
}


# For an inner op and an outer one, of which one has a slope of zero and the other an infinite one.
_FOR_LIMITS = {
    ("Sigmoid", "Log Log1p"): (
        "stay with logits: log(sigmoid(x)) is tf.math.log_sigmoid(x), log(1 − sigmoid(x)) is "
        "log_sigmoid(−x), and Keras's losses take from_logits=True."
    ),
    ("Softmax", "Log Log1p"): "use tf.nn.log_softmax, or a loss that takes logits.",
    ("Tanh", "Log Log1p"): "write 1 ± tanh(x) as 2 sigmoid(±2x), and use tf.math.log_sigmoid.",
    ("Erf Erfc", "Log Log1p"): "use tfgrads.log_ndtr.",
    ("Exp Expm1", "Log Log1p"): (
        "write log(1 + exp(x)) as tf.math.softplus(x), and a sum with tf.reduce_logsumexp."
    ),
    ("Log Log1p", "Exp Softmax LogSoftmax"): (
        "for a mixture, use tfgrads.logsumexp(x, weights); else cancel the logarithm by hand, as "
        "x ** a does for exp(a log x)."
    ),
    ("Acos Asin Acosh", "Cos Sin Cosh"): "write it as a polynomial: cos(2 acos c) is 2c² − 1.",
}
_LIMIT = "cancel the two ops by hand, or use a series near this point under tf.where."
CURVED = (
    "keep its input away from this point. A smooth function written through a kink, such as the "
    "square of a norm, must be written without the root, or as a series near 0."
)


def for_limit(inner: Step, outer: Step) -> str:
    """For 0 · ∞, where the zero is the slope of one of these and no selection."""
    for (inners, outers), remedy in _FOR_LIMITS.items():
        if inner.type in inners.split() and outer.type in outers.split():
            return remedy
    remedy = _FOR_OPS["Sqrt"] if outer.type == "Sqrt" else _LIMIT
    is_kink = outer.record.root and not inner.record.saturates and inner.record.elementwise
    is_convention = is_kink or (inner.record.overflows and outer.record.saturates)
    return f"{way}, or {remedy}" if is_convention and (way := _switch()) else remedy


def for_cut(step: Step) -> str:
    if step.type in registered_ops() and step.type not in _FOR_CUTS and not is_enabled():
        return f"import tfgrads.register, which has a rule for {step.type}."
    return _FOR_CUTS.get(step.type, _SURROGATE)


def for_step(step: Step, inputs: np.ndarray, output: np.ndarray, is_unused: bool) -> str:
    """A remedy, from the values at the fault and whether a selection dropped its gradient."""
    if np.isnan(inputs).any():
        return "its input already holds NaN; look at the data and variables that it comes from."
    if is_unused:
        way = _switch() if step.type in registered_ops() else ""
        return (
            "a zero upstream gradient, as from a branch that tf.where drops, met a slope that is "
            f"not finite; {way and f'{way}, or '}mask the op's input too."
        )
    for ops, remedy in _FOR_OPS.items():
        if step.type in ops.split():
            return remedy
    if step.backward is not None and not step.is_ours and np.isfinite(output).all():
        return "its own gradient rule gives this; check that with tfgrads.testing.check_gradients."
    if abs(inputs[np.isfinite(inputs)]).max(initial=0) > _RUNAWAY:
        return "these values overflow; if they grew in training, lower the learning rate or clip."
    return "keep its inputs finite and inside its domain, rescale them, or use a wider dtype."


def _switch() -> str:
    """How to make selections absorb, if they do not."""
    if not is_enabled():
        return "import tfgrads.register"
    return "" if is_absorbing() else "let zeros absorb (absorb_zeros=True)"
