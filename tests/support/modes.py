"""Ways to differentiate and to run a function, which compose into any mix of modes."""

import functools

import tensorflow as tf


def dense(gradient, like):
    return tf.zeros_like(like) if gradient is None else tf.convert_to_tensor(gradient)


def reverse(f, index=0):
    def derivative(*args):
        with tf.GradientTape() as tape:
            tape.watch(args[index])
            y = f(*args)
        return dense(tape.gradient(y, args[index]), args[index])

    return derivative


def forward(f, index=0):
    """The derivative along a tangent of ones, which for an elementwise f is its slope."""

    def derivative(*args):
        with tf.autodiff.ForwardAccumulator(args[index], tf.ones_like(args[index])) as accumulator:
            y = f(*args)
        return dense(accumulator.jvp(y), y)

    return derivative


def symbolic(f, index=0):
    """`tf.gradients`, which needs a graph around it."""
    return lambda *args: dense(tf.gradients(f(*args), args[index])[0], args[index])


def jacobian(f, index=0):
    def derivative(*args):
        with tf.GradientTape() as tape:
            tape.watch(args[index])
            y = tf.reshape(f(*args), [-1])
        return tf.reduce_sum(tape.jacobian(y, args[index]), 0)

    return derivative


def eager(f):
    return f


def graph(f):
    return tf.function(f, autograph=False)


def xla(f):
    return tf.function(f, autograph=False, jit_compile=True)


def _with_shapes(f, shape_of):
    @functools.cache
    def traced(*signature):
        return tf.function(f, input_signature=signature, autograph=False)

    return lambda *args: traced(*(tf.TensorSpec(shape_of(x), x.dtype) for x in args))(*args)


def with_unknown_sizes(f, args):
    signature = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in args]
    return graph(f).get_concrete_function(*signature)


def dynamic(f):
    return _with_shapes(f, lambda x: [None] * x.shape.rank)


def unranked(f):
    return _with_shapes(f, lambda x: None)


def session(f):
    def run(*args):
        values = [x.numpy() for x in args]
        with tf.Graph().as_default(), tf.compat.v1.Session() as running:
            fed = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in values]
            return running.run(f(*fed), dict(zip(fed, values, strict=True)))

    return run


DERIVATIVES = {step.__name__: step for step in (reverse, forward, symbolic, jacobian)}
RUNNERS = {step.__name__: step for step in (graph, xla, dynamic, unranked, session)}

FIRST_ORDER = [
    "reverse",
    "forward",
    "jacobian",
    "reverse graph",
    "graph reverse",
    "graph forward",
    "forward graph",
    "reverse xla",
    "xla reverse",
    "forward xla",
    "reverse dynamic",
    "forward unranked",
    "symbolic session",
]
SECOND_ORDER = [
    "reverse reverse",
    "reverse forward",
    "forward reverse",
    "forward forward",
    "reverse jacobian",
    "jacobian reverse",
    "graph reverse reverse",
    "reverse graph reverse",
    "reverse graph forward",
    "reverse reverse xla",
    "reverse forward xla",
    "forward forward graph",
    "reverse reverse unranked",
    "symbolic symbolic session",
]


def mix(f, steps, wrt=None):
    """Apply steps such as "reverse graph forward" to f, innermost first.

    `wrt` gives the argument of each derivative in turn; the default is always the first.
    """
    indices = iter(wrt or [0] * len(steps.split()))

    def apply(f, step):
        return RUNNERS[step](f) if step in RUNNERS else DERIVATIVES[step](f, next(indices))

    return functools.reduce(apply, steps.split(), f)


def order_of(steps):
    return sum(step in DERIVATIVES for step in steps.split())


def saved_and_loaded(f, args, folder):
    """f after a SavedModel round trip."""
    module = tf.Module()
    module.f = tf.function(f, input_signature=[tf.TensorSpec.from_tensor(x) for x in args])
    tf.saved_model.save(module, str(folder))
    loaded = tf.saved_model.load(str(folder))
    return lambda *args: loaded.f(*args)
