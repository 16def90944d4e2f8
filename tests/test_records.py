"""Every fact in an op's record, on each use of the op that the table makes."""

import contextlib
import dataclasses
import itertools

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close
from tests.support.problem import weights, wide
from tests.support.settings import without_op_tracebacks
from tests.support.specimens import specimens
from tests.support.wiring import reads
from tfgrads import _internals
from tfgrads._core.ops import bounds
from tfgrads._core.ops.records import FIRST, RECORDS, Kinks, Record
from tfgrads._core.ops.stack import Stack
from tfgrads._core.ops.stacking import at_once, over_leading_axes
from tfgrads._core.ops.wiring import aligned
from tfgrads._core.tensors.precision import epsilon

ROWS = 3  # As many as the table's most common size, so that a swapped axis keeps its shape.
# Only a graph has these, so they have tests of their own below.
IN_GRAPHS = {"Placeholder", "VariableV2"}


@pytest.fixture(autouse=True, scope="module")
def rules_on():
    with tfgrads.enabled(), without_op_tracebacks():
        yield


def close(actual, expected, specimen):
    floats = filter(is_float, [*specimen.inputs, *expected])
    rtol = max((epsilon(x.dtype) ** 0.7 for x in floats), default=0)
    for a, e in zip(actual, expected, strict=True):
        assert a.dtype == e.dtype, specimen
        a, e = (np.nan_to_num(wide(x), nan=7, posinf=8, neginf=9) for x in (a, e))
        assert_close(a, e, rtol, where=repr(specimen))


def is_float(x):
    return x.dtype.is_floating or x.dtype.is_complex


def noise(specimen, places, seed):
    inputs = specimen.inputs
    return {
        i: tf.constant(weights(inputs[i], seed + 10 * i)) for i in places if is_float(inputs[i])
    }


def is_linear_in(specimen, places):
    if all(map(is_float, specimen.step.outputs)) and (x := noise(specimen, places, 1)):
        y = noise(specimen, places, 2)
        both = specimen.run({i: x[i] - 2 * y[i] for i in x})
        close(both, [a - 2 * b for a, b in zip(*map(specimen.run, (x, y)), strict=True)], specimen)


def linear(specimen, record):
    is_linear_in(specimen, range(len(specimen.inputs))[record.linear])


def factors(specimen, record):
    for place in set(record.factors) & set(specimen.floats):
        is_linear_in(specimen, [place])


def fused(specimen, record):
    is_linear_in(specimen, [record.fused])


def elementwise(specimen, _):
    """Reversing the elements of the broadcast inputs reverses those of the result."""
    [y] = specimen.step.outputs
    flip = lambda x: tf.reshape(tf.reshape(tf.broadcast_to(x, y.shape), [-1])[::-1], y.shape)
    if y.dtype not in (tf.resource, tf.variant) and "shape" not in specimen.step.attributes:
        close(specimen.run(dict(enumerate(map(flip, specimen.inputs)))), [flip(y)], specimen)


def selects(specimen, _):
    real = {i: x for i, x in noise(specimen, specimen.floats, 3).items() if x.dtype.is_floating}
    if real and (y := specimen.run(real)[0]).dtype.is_floating:
        given = np.concatenate([np.ravel(x) for x in real.values()])
        # An index that is ignored gives 0, and the maximum of nothing is infinite.
        assert np.isin(y, [*given, 0, np.inf, -np.inf]).all(), specimen


def flat(specimen, _):
    if not _internals.is_seeded_by_attributes(specimen.step.type):  # Or it draws anew each time.
        nudged = {i: specimen.inputs[i] * (1 + 1e-12) for i in specimen.floats[:1]}
        is_stopped = specimen.step.type == "StopGradient"
        [y] = specimen.step.outputs
        assert is_stopped or np.mean(specimen.run(nudged)[0] == y) > 0.5, specimen


def whole(specimen, record):
    assert all((np.asarray(x) % 1 == 0).all() for x in specimen.inputs[record.whole]), specimen


def reads_only_shape(specimen, _):
    close(specimen.run(noise(specimen, specimen.floats, 4)), specimen.step.outputs, specimen)


def gives(specimen, record):
    for y in map(wide, specimen.step.outputs):
        is_size = specimen.step.outputs[0].dtype.is_integer
        inside = (record.gives.low <= y.real) & (y.real <= record.gives.high)
        assert (inside | (is_size & (y == 0))).all() and np.isfinite(y).all(), specimen


BOXES = [(0.5, 2), (-3, -0.25), (-1, 4), (0, 1), (2, 2), (1, 3), (-6, 0)]


def within_bounds(specimen, record):
    places = [i for i in specimen.floats if specimen.inputs[i].dtype.is_floating]
    if len(places) < len(specimen.floats) or not places or not is_float(specimen.step.outputs[0]):
        return
    random = np.random.default_rng(0)
    for turn in range(len(BOXES) + 4 * (len(places) > 1)):
        boxes = [
            BOXES[turn] if turn < len(BOXES) else BOXES[random.integers(len(BOXES))] for _ in places
        ]
        with np.errstate(all="ignore"):
            interval = record.bounds(*(tuple(map(float, box)) for box in boxes))
        if interval is None or not interval[0] <= interval[1]:
            continue
        if record.mixes and min(boxes)[0] < 0 and len(places) > 2:  # One is a variance.
            continue
        values = {}
        for place, (low, high) in zip(places, boxes, strict=True):
            x = specimen.inputs[place]  # A third of the elements lie on each end.
            spread = np.clip(random.uniform(2 * low - high, 2 * high - low, x.shape), low, high)
            values[place] = tf.cast(tf.constant(spread), x.dtype)
        y = wide(specimen.run(values)[0])
        if record.selects:
            y = y[np.isfinite(y) & (y != 0)]
        slack = 1e-2 * np.abs(y)
        assert ((interval[0] <= y + slack) & (y - slack <= interval[1])).all(), (specimen, boxes)
        assert np.isfinite(y).all(), (specimen, boxes)


def kinks(specimen, record):
    """Slopes agree on both sides of 0, ±1 and ties, but where the record says they may not."""
    [y, *_], count = specimen.step.outputs, len(specimen.inputs)
    if record.kinks is Kinks.AT_TIED_SPECTRA:
        spectrum = specimen.run({0: 3 * tf.eye(2, dtype=specimen.inputs[0].dtype)})[0]
        assert np.allclose(spectrum, 3)
    if not all(x.dtype == tf.float64 for x in (y, *specimen.inputs)) or not record.elementwise:
        return
    points = np.array(list(itertools.product([0.0, 1.0, -1.0, 0.7], repeat=count)))
    excused = {
        Kinks.AT_ZERO: (points == 0).any(1),
        Kinks.AT_TIES: (points[:, :1] == points[:, 1:]).any(1)
        | (points[:, -1] == points[:, 1 % count]) & (count > 2),
    }.get(record.kinks, np.zeros(len(points), bool))
    value = lambda x: wide(specimen.step.run(list(map(tf.constant, x.T)))[0])
    for place in set(range(count)) - set(range(count)[record.whole]):
        h = 1e-6 * np.eye(count)[place]
        with np.errstate(all="ignore"):
            left, right = value(points) - value(points - h), value(points + h) - value(points)
            is_kink = abs(right - left) > 1e-8 + 1e-2 * (abs(left) + abs(right))
            is_tame = np.isfinite(left + right) & (abs(left) + abs(right) < 1e-4)
        assert not (is_kink & is_tame & ~excused).any(), (specimen, points[is_kink & is_tame])


def overflows(specimen, _):
    if (x := specimen.inputs[0]).dtype.is_floating:
        assert np.isinf(specimen.run({0: tf.fill(x.shape, tf.cast(1000, x.dtype))})[0]).all()


def uses_all(specimen, record):
    """A NaN in any one place of an input reaches the result."""
    for place in specimen.floats[:1] if record.mixes else specimen.floats:
        x = specimen.inputs[place]
        for k in {0, np.size(x) // 2, np.size(x) - 1} if np.size(x) else ():
            spoiled = np.array(x)
            spoiled.flat[k] = np.nan
            results = filter(is_float, specimen.run({place: tf.constant(spoiled)}))
            assert any(np.isnan(wide(y)).any() or not np.size(y) for y in results), specimen


def at_points(specimen, values):
    """The op in float64, with every operand at each of the values in turn, or None."""
    if all(x.dtype == tf.float64 for x in specimen.inputs):
        points = np.array(list(itertools.product(values, repeat=len(specimen.inputs))))
        return points, lambda x: wide(specimen.step.run(list(map(tf.constant, x.T)))[0])


def root(specimen, _):
    """Somewhere a finite value is steeper and steeper from one side."""
    if found := at_points(specimen, [0.0, 1.0, -1.0, 0.5]):
        points, value = found
        steps = [sign * h for h in np.eye(points.shape[1]) for sign in (1, -1)]
        with np.errstate(all="ignore"):
            slope = lambda h: abs(value(points + h) - value(points)) / abs(h).max()
            grows = [slope(1e-12 * h) >= 1.5 * slope(1e-3 * h) + 1 for h in steps]
        assert (np.any(grows, 0) & np.isfinite(value(points))).any(), specimen


def saturates(specimen, _):
    if specimen.inputs[-1].dtype == tf.float64:
        last, ones = len(specimen.inputs) - 1, tf.ones_like(specimen.inputs[-1])
        far = lambda x: wide(specimen.run({last: x * ones})[0])
        is_level = lambda sign: np.allclose(far(sign * 1e10), far(sign * 1e20), atol=1e-8)
        assert any(is_level(sign) and np.isfinite(far(sign * 1e20)).all() for sign in (1, -1))


def counts(specimen, record):
    """Integers stay within the bounds that floats do."""
    values = [x for x in specimen.inputs[record.counts] if x.dtype.is_integer and np.size(x)]
    if values and len(values) == len(specimen.inputs[record.counts]):
        interval = record.bounds(*((float(np.min(x)), float(np.max(x))) for x in values))
        y = np.asarray(specimen.step.outputs[0])
        assert interval is None or ((interval[0] <= y) & (y <= interval[1])).all(), specimen


def harmless(specimen, _):
    before = [_value(x) for x in specimen.inputs]
    close(specimen.run({}), specimen.step.outputs, specimen)
    assert all(map(np.array_equal, before, map(_value, specimen.inputs)))


def _value(x):
    if x.dtype == tf.resource:
        return tf.raw_ops.ReadVariableOp(resource=x, dtype=_internals.variable_dtype(x))
    return x


def draws(specimen, record):
    shape = tf.constant([5])
    rows = Stack(tf.range(ROWS), tf.TensorShape([]))
    [y] = record.stacking(specimen.step, shape, rows)
    assert y.shape == (ROWS, 5) and len(np.unique(y)) == ROWS * 5


def moves(specimen, record):
    """Doubling what it moves doubles its floats, and changes nothing else."""
    moved = set(range(len(specimen.inputs))[record.moves]) & set(specimen.floats)
    if all(map(is_float, specimen.step.outputs)) or moved:
        doubled = specimen.run({i: 2 * specimen.inputs[i] for i in moved})
        expected = [2 * y if moved and is_float(y) else y for y in specimen.step.outputs]
        close(doubled, expected, specimen)
    reads(specimen, record)


def variations(specimen):
    """By place, the values of the inputs that vary, in each row: every float alone, all the
    floats, each input of another kind, and all together. Rows that the op refuses are left out."""
    inputs, floats = specimen.inputs, specimen.floats
    others = [i for i, x in enumerate(inputs) if x.dtype.is_integer or x.dtype.is_bool]

    def in_row(x, k):
        if is_float(x):  # Near the given value, and as symmetric as that is.
            return x * tf.cast(1 + k / 64, x.dtype) + x * tf.reduce_mean(x) * tf.cast(
                k / 128, x.dtype
            )
        return tf.constant(np.roll(x, k, 0)) if x.shape.rank else x

    sets = [*([i] for i in floats[:3] + others), floats, *([i, *floats] for i in others)]
    for places in filter(None, dict.fromkeys(map(tuple, sets))):
        rows = [{i: in_row(inputs[i], k) for i in places} for k in range(ROWS)]
        yield rows, {i: tf.stack([row[i] for row in rows]) for i in places}


def compare_stacks(specimen, stack):
    """`stack(values)` gives the results in all rows, or None."""
    has_stacked = False
    for rows, values in variations(specimen):
        is_setting = any(not is_float(x) for x in values.values())
        with contextlib.suppress(*[tf.errors.InvalidArgumentError] * is_setting):
            if (found := stack(values)) is not None:
                expected = [tf.stack(y) for y in zip(*map(specimen.run, rows), strict=True)]
                close(found, expected, specimen)
                has_stacked = True
    return has_stacked


def with_stacks(step, inputs, values):
    operands = [Stack(values[i], x.shape) if i in values else x for i, x in enumerate(inputs)]
    results = at_once(step, operands)
    return results and [x.values for x in results]


def stacks_eagerly(specimen):
    with _internals.scratch_graph():
        step = specimen.traced(specimen.inputs)
    for y, like in zip(step.outputs, specimen.step.outputs, strict=True):
        y.set_shape(like.shape)
    return compare_stacks(specimen, lambda values: with_stacks(step, specimen.inputs, values))


def stacks_with_unknown_sizes(specimen):
    def hidden(x):
        return tf.compat.v1.placeholder_with_default(x, [None] * x.shape.rank)

    def stack(values):
        inputs = [hidden(x) if is_float(x) else x for x in specimen.inputs]
        try:
            step = specimen.traced(inputs)
        except ValueError:  # The op's own shape inference needs the sizes.
            return None
        return with_stacks(step, inputs, {i: hidden(x) for i, x in values.items()})

    def run(values):
        traced = modes.graph(lambda: stack(values)).get_concrete_function()
        return traced.structured_outputs and traced()

    return compare_stacks(specimen, run)


def stacks_in_pfor(specimen):
    """What `tape.jacobian` does, in each float input."""

    def run(values):
        if all(map(is_float, values.values())):
            with contextlib.suppress(
                ValueError, TypeError, tf.errors.OpError
            ):  # Loud is not wrong.
                row = tf.autograph.experimental.do_not_convert(specimen.run)
                return tf.vectorized_map(row, values, warn=False)

    return compare_stacks(specimen, run)


CHECKS = {
    "linear": linear,
    "factors": factors,
    "fused": fused,
    "elementwise": elementwise,
    "selects": selects,
    "flat": flat,
    "whole": whole,
    "reads_only_shape": reads_only_shape,
    "gives": gives,
    "bounds": within_bounds,
    "kinks": kinks,
    "overflows": overflows,
    "uses_all": uses_all,
    "root": root,
    "saturates": saturates,
    "counts": counts,
    "harmless": harmless,
    "draws": draws,
    "moves": moves,
    "reads": reads,
}


def check(op, record):
    assert specimens().get(op), f"no row of the table runs {op}"
    declared = [name for name in CHECKS if getattr(record, name) != getattr(Record(), name)]
    for specimen, name in itertools.product(specimens()[op], declared):
        CHECKS[name](specimen, record)


STACKED = sorted(op for op, r in RECORDS.items() if (r.stacking or r.elementwise) and not r.draws)


@pytest.mark.every_release
@pytest.mark.parametrize("op", sorted(set(RECORDS) - IN_GRAPHS))
def test_facts(op):
    check(op, RECORDS[op])


@pytest.mark.every_release
@pytest.mark.parametrize("op", STACKED)
def test_stacking(op):
    assert any([stacks_eagerly(specimen) for specimen in specimens()[op]])  # noqa: C419


@pytest.mark.slow
@pytest.mark.parametrize("stack", [stacks_with_unknown_sizes, stacks_in_pfor])
@pytest.mark.parametrize("op", [op for op in STACKED if RECORDS[op].stacking])
def test_stacking_in_graphs(op, stack):
    for specimen in specimens()[op]:
        stack(specimen)


def test_every_fact_has_a_check():
    # These are judgements, which choose a mask or a message.
    fields = {field.name for field in dataclasses.fields(Record)}
    assert fields - set(CHECKS) == {"stacking", "mixes", "guards", "costly"}


@pytest.mark.parametrize(
    ("op", "wrong"),
    [
        ("Square", {"linear": FIRST}),
        ("RealDiv", {"factors": (1,)}),
        ("TanhGrad", {"fused": 0}),
        ("Cumsum", {"elementwise": True}),
        ("Mean", {"selects": True}),
        ("Sin", {"flat": True}),
        ("Zeta", {"whole": FIRST}),
        ("Neg", {"reads_only_shape": True}),
        ("OnesLike", {"gives": bounds.ZERO}),
        ("Sub", {"bounds": bounds.hull}),
        ("Log", {"bounds": bounds.no_pole}),
        ("Abs", {"elementwise": True, "kinks": Kinks.NOWHERE}),
        ("Maximum", {"elementwise": True, "kinks": Kinks.AT_ZERO}),
        ("Tanh", {"overflows": True}),
        ("GatherV2", {"uses_all": True}),
        ("Sin", {"root": True}),
        ("Asinh", {"saturates": True}),
        ("Cumsum", {"reads": aligned}),
        ("Square", {"moves": FIRST}),
    ],
)
def test_a_wrong_fact_fails(op, wrong):
    with pytest.raises((AssertionError, tf.errors.InvalidArgumentError)):
        check(op, Record(**wrong))


def test_a_wrong_way_to_stack_fails(monkeypatch):
    monkeypatch.setitem(RECORDS, "Cumsum", Record(stacking=over_leading_axes()))
    with pytest.raises(AssertionError):
        test_stacking("Cumsum")
