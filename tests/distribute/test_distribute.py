import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.distribute.replicas import DATA, EFFECTS, MEAN, model
from tests.support import modes
from tfgrads.distribute import pbroadcast, psum, sharded_log_prob_parts

ROOT = pathlib.Path(__file__).parents[2]


def reports_of(settings):
    """Run the program once for each dict of environment variables, all at the same time."""
    inherited = {k: v for k, v in os.environ.items() if k != "TF_CONFIG"}
    command = [sys.executable, "-m", "tests.distribute.replicas"]
    with contextlib.ExitStack() as stack:
        processes = []
        for setting in settings:
            environment = {**inherited, "CUDA_VISIBLE_DEVICES": "", **setting}
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def two_workers():
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (one, two)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in (0, 1)]
    return [{"TF_CONFIG": json.dumps(c), "no_grpc_proxy": "127.0.0.1"} for c in configs]


def single_machine(index):
    residuals = DATA - EFFECTS * MEAN
    return {
        "index": index,
        "parts": {
            "mean": -(MEAN**2) / 2,
            "effects": -((EFFECTS - MEAN) ** 2).sum() / 2,
            "data": -(residuals**2).sum() / 2,
        },
        "slopes": [
            -MEAN + (EFFECTS - MEAN).sum() + (residuals * EFFECTS).sum(),
            (MEAN - EFFECTS + residuals * MEAN)[index].tolist(),
        ],
        "curvatures": [-7 - (EFFECTS**2).sum(), (1 + residuals - EFFECTS * MEAN)[index].tolist()],
        "sums": {"scaled": (MEAN * EFFECTS.sum(0)).tolist(), "count": 6, "single": 2},
        "gradients": [EFFECTS.sum(), [MEAN] * 3],
        "tangent": (MEAN * EFFECTS.sum(0)).tolist(),
    }


@pytest.mark.slow
@pytest.mark.parametrize("settings", [lambda: [{}], two_workers], ids=["mirrored", "multi-worker"])
def test_replicas_match_the_single_machine_model(settings):
    reports = reports_of(settings())
    assert all("inside strategy.run" in report.pop("outside run") for report in reports)
    for mode in ("eager True", "eager False", "graph True", "graph False"):
        found = [replica for report in reports for replica in report[mode]]
        expected = [single_machine(0), single_machine(1)]
        tf.nest.assert_same_structure(found, expected)
        np.testing.assert_allclose(tf.nest.flatten(found), tf.nest.flatten(expected), err_msg=mode)


@pytest.mark.parametrize("steps", ["reverse", "forward graph"])
def test_outside_a_strategy_all_are_the_identity(steps):
    parts = sharded_log_prob_parts(model, {"mean": False, "effects": True, "data": True})
    total = lambda mean: sum(parts({"mean": mean, "effects": EFFECTS, "data": DATA}).values())
    found = modes.mix(lambda mean: psum(total(pbroadcast(mean))), steps)(
        tf.constant(MEAN, "float64")
    )
    np.testing.assert_allclose(found, single_machine(0)["slopes"][0])


def test_one_flag_may_cover_a_nested_value_and_containers_keep_their_types():
    parts = sharded_log_prob_parts(lambda v: (v[0]["a"] + v[0]["b"], -v[1]), [False, True])
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        found = tf.distribute.get_strategy().run(parts, [[{"a": 1.0, "b": 2.0}, 4.0]])
    assert found == (3, -4)


def test_a_gradient_from_outside_the_replicas_is_refused():
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    with pytest.raises(RuntimeError, match="gradient of psum must be taken inside"):
        modes.reverse(lambda x: strategy.run(psum, [x]))(tf.constant(1.0))


@pytest.mark.parametrize(
    ("fn", "sharded", "error", "message"),
    [
        (None, [True, False], TypeError, "fn must be callable"),
        (list, [True, "data"], TypeError, r"sharded\[1\] must be True or False"),
        (list, [True], ValueError, "values must have the structure of sharded"),
        (sum, [True, False], ValueError, r"fn\(values\) must have the structure of sharded"),
    ],
)
def test_bad_input(fn, sharded, error, message):
    with pytest.raises(error, match=message):
        sharded_log_prob_parts(fn, sharded)([1.0, 2.0])
