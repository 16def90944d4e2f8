"""What to do about a step whose gradient is not finite, or missing."""

import numpy as np

from tfgrads._core.ops.steps import Step
from tfgrads._switch import is_enabled, registered_ops

ABSORBED = (
    "none is needed if the zero is exact, as in a masked branch; if it comes from underflow or "
    "saturation, use a stable formula."
)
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


def for_cut(step: Step) -> str:
    if step.type in registered_ops() and step.type not in _FOR_CUTS and not is_enabled():
        return f"import tfgrads.register, which has a rule for {step.type}."
    return _FOR_CUTS.get(step.type, _SURROGATE)


def for_step(step: Step, inputs: np.ndarray, output: np.ndarray, is_unused: bool) -> str:
    """A remedy, from the values at the fault and whether its upstream gradient is zero."""
    if np.isnan(inputs).any():
        return "its input already holds NaN; look at the data and variables that it comes from."
    if is_unused:
        can_absorb = step.type in registered_ops()
        switch = (
            "let zeros absorb (absorb_zeros=True)" if is_enabled() else "import tfgrads.register"
        )
        return (
            "a zero upstream gradient, as from a branch that tf.where drops, met a slope that is "
            f"not finite; {f'{switch}, or ' if can_absorb else ''}mask the op's input too."
        )
    for ops, remedy in _FOR_OPS.items():
        if step.type in ops.split():
            return remedy
    if step.backward is not None and not step.is_ours and np.isfinite(output).all():
        return "its own gradient rule gives this; check that with tfgrads.testing.check_gradients."
    if abs(inputs[np.isfinite(inputs)]).max(initial=0) > _RUNAWAY:
        return "these values overflow; if they grew in training, lower the learning rate or clip."
    return "keep its inputs finite and inside its domain, rescale them, or use a wider dtype."
