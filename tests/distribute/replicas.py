"""A program that runs a split model on two replicas, and prints each local one's results as JSON.

With TF_CONFIG set it is one of two workers. Without, it makes two logical CPUs.
"""

import json
import os

import numpy as np
import tensorflow as tf

import tfgrads
from tfgrads.distribute import pbroadcast, psum, sharded_log_prob_parts

MEAN = 0.7
EFFECTS = np.array([[0.1, -1.2, 0.4], [2.0, 0.3, -0.6]])
DATA = np.array([[1.0, 0.5, -0.5], [1.5, 2.5, 0.0]])


def model(values):
    mean, effects, data = values["mean"], values["effects"], values["data"]
    return {
        "mean": -(mean**2) / 2,
        "effects": -tf.reduce_sum((effects - mean) ** 2) / 2,
        "data": -tf.reduce_sum((data - effects * mean) ** 2) / 2,
    }


def split_model(mean, effects, data):
    parts = sharded_log_prob_parts(model, {"mean": False, "effects": True, "data": True})
    found = parts({"mean": mean, "effects": effects, "data": data})
    with tf.GradientTape() as outer:
        outer.watch([mean, effects])
        with tf.GradientTape() as inner:
            inner.watch([mean, effects])
            total = sum(parts({"mean": mean, "effects": effects, "data": data}).values())
        slopes = inner.gradient(total, [mean, effects])
    return {
        "parts": found,
        "slopes": slopes,
        "curvatures": outer.gradient(slopes[0], [mean, effects]),
    }


def collectives(mean, effects):
    with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(effects, effects) as tangents:
        tape.watch(effects)
        sums = psum({"scaled": pbroadcast(mean) * effects, "count": 3, "single": tf.ones([])})
    gradients = tape.gradient(sums["scaled"], [mean, effects])
    return {"sums": sums, "gradients": gradients, "tangent": tangents.jvp(sums["scaled"])}


def refusal(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)


def main():
    if "TF_CONFIG" in os.environ:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        variable = tf.Variable(MEAN, dtype=tf.float64)
        report = {"outside run": refusal(lambda: psum(1.0))}

    def replica():
        index = tf.distribute.get_replica_context().replica_id_in_sync_group
        effects, data = tf.gather(EFFECTS, index), tf.gather(DATA, index)
        mean = tf.constant(MEAN, tf.float64)
        return {
            "index": index,
            **split_model(mean, effects, data),
            **collectives(variable, effects),
        }

    def run():
        return strategy.experimental_local_results(strategy.run(replica))

    for rules in (True, False):
        with tfgrads.enabled(rules):
            for name, call in {"eager": run, "graph": tf.function(run)}.items():
                report[f"{name} {rules}"] = tf.nest.map_structure(
                    lambda x: np.array(x).tolist(), call()
                )
    print(json.dumps(report))


if __name__ == "__main__":
    main()
