"""`audit`: which of a function's derivatives to distrust."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfgrads._calls.arguments import HIGHEST_NESTED_ORDER, checked_integer, without_autograph
from tfgrads._core.rules.withheld import collected
from tfgrads._explain.auditing import limits, saturation, stock, unreached
from tfgrads._explain.auditing.program import Program
from tfgrads._explain.backward import Backward
from tfgrads._explain.findings import Explanation, merged
from tfgrads._explain.state import all_preserved
from tfgrads._explain.values import describe_error, has_nan
from tfgrads._internals import Author
from tfgrads._switch import enabled, is_enabled

_OPAQUE = (
    "f calls a loaded, concrete or vectorized function. Its ops cannot be seen, and it keeps the "
    "rules with which it was first differentiated."
)
# Options of `value_and_gradient` that have no bearing on what is found.
_IGNORED = ("name", "unconnected", "use_gradient_tape")


@without_autograph
def audit(
    f: Callable[..., Any],
    *args: Any,
    order: int = 1,
    has_aux: bool = False,
    output_gradients: Any = None,
    auto_unpack_single_arg: bool = True,
    **kwargs: Any,
) -> Explanation:
    """Say which derivatives of `f`, up to `order` and at these inputs, are not to be trusted.

    It takes what `value_and_gradient` takes; with no arguments, it examines every trainable
    variable that `f` reads. The `.findings` name each op at which stock TensorFlow differs from
    tfgrads, and each at which even ours is not the derivative. `f` runs several times, eagerly.
    The switch, variables and random state are as before afterwards.
    """
    order = checked_integer(order, "order", least=1, most=HIGHEST_NESTED_ORDER)
    program = Program(
        f,
        args,
        {name: x for name, x in kwargs.items() if name not in _IGNORED},
        has_aux=has_aux,
        output_gradients=output_gradients,
        unpack=auto_unpack_single_arg,
    )
    is_on, towers = is_enabled(), {}
    for on in (is_on, not is_on):  # A concrete function keeps the rules that it meets first.
        with enabled(on):
            towers[on] = program.tower(order)
    notes: list[str] = []
    with enabled(), all_preserved(), np.errstate(all="ignore"), collected():
        backward, ours = Backward(program.trace()), towers[True]
        found = [
            *limits.findings(program, backward, ours, notes),
            *saturation.saturated(backward),
            *unreached.findings(backward, ours),
            *stock.findings(program, backward, towers[False], ours, is_on),
        ]
    if any(step.author is Author.FUNCTION for step in backward.upstream):
        notes.append(_OPAQUE)
    if ours.error and not any(finding.kind == "none" for finding in found):
        notes.append(f"order {len(ours.levels) + 1} raised {describe_error(ours.error)}")
    checked = len(ours.levels)
    orders = "the gradient" if checked == 1 else f"the derivatives up to order {checked}"
    all_clear = f"No findings: at these inputs, stock and tfgrads agree on {orders}."
    is_nan = any(map(has_nan, ours.outputs))
    return Explanation(merged(found), is_nan, tuple(notes), all_clear)
