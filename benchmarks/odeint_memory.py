"""Peak tensor memory of odeint and its gradient, as the number of steps grows."""

import os

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # The default allocator keeps no counts.

import tensorflow as tf

import tfgrads

SIZE = 20_000
SPANS = (2.0, 20.0, 200.0)


def rotation(t: tf.Tensor, y: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    return rate * tf.stack([-y[1], y[0]])


def solve(rate: tf.Tensor, span: tf.Tensor, adjoint: str, f=rotation) -> tf.Tensor:
    return tfgrads.odeint(f, tf.ones([2, SIZE // 2]), [0, span], args=(rate,), adjoint=adjoint)


def calls_of_f(span: float) -> int:
    calls = tf.Variable(0)
    solve(tf.ones([]), span, "direct", lambda *x: (calls.assign_add(1), rotation(*x))[1])
    return int(calls)


def peaks(adjoint: str, rates: tf.Tensor, in_graph: bool) -> list[float]:
    """For each span, in multiples of the state's size."""

    def gradient(span: tf.Tensor) -> tf.Tensor:
        return tfgrads.value_and_gradient(lambda rate: solve(rate, span, adjoint), rates)[1]

    run, found = tf.function(gradient) if in_graph else gradient, []
    for span in SPANS:
        tf.config.experimental.reset_memory_stats("CPU:0")
        before = tf.config.experimental.get_memory_info("CPU:0")["current"]
        run(tf.constant(span))
        peak = tf.config.experimental.get_memory_info("CPU:0")["peak"]
        found.append((peak - before) / (4 * SIZE))
    return found


def main() -> None:
    tf.config.set_visible_devices([], "GPU")
    print(f"Peak memory in states of {SIZE:,} floats.\n")
    print(
        "| adjoint | parameters | mode |",
        " | ".join(f"{calls_of_f(s):,} calls of f" for s in SPANS),
        "|",
    )
    print("| --- | --: | --- |" + " --: |" * len(SPANS))
    for adjoint, count in (("direct", 1), ("direct", SIZE // 2), ("backsolve", SIZE // 2)):
        for mode in ("eager", "tf.function"):
            cells = (f"{peak:,.0f}" for peak in peaks(adjoint, tf.ones([count]), mode != "eager"))
            print(f"| {adjoint} | {count:,} | {mode} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
