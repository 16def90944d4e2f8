"""Ops that would stop a graph from running on a GPU, read from TensorFlow's kernel registry.

Soft placement moves an op without a GPU kernel to the CPU, unless it is inside an `If` or a
`While` that is not lowered, which runs on one device as a whole.
"""

import functools
import itertools

from tensorflow.python.framework import kernels  # noqa: TID251

CONTROL_FLOW = {"If", "StatelessIf", "While", "StatelessWhile", "Case", "StatelessCase"}


def nodes_of(graph_def):
    return itertools.chain(graph_def.node, *(f.node_def for f in graph_def.library.function))


@functools.cache
def gpu_kernels(op):
    registered = kernels.get_registered_kernels_for_op(op).kernel
    return [kernel for kernel in registered if kernel.device_type in ("GPU", "DEFAULT")]


def runs_on_gpu(node):
    def allows(constraint):
        value = node.attr[constraint.name]
        return {*(value.list.type or [value.type])} <= {0, *constraint.allowed_values.list.type}

    return any(all(map(allows, kernel.constraint)) for kernel in gpu_kernels(node.op))


def confined(graph_def):
    """The nodes inside control flow that is not lowered. What XLA compiles needs no kernel."""
    bodies = {f.signature.name: f.node_def for f in graph_def.library.function}

    def walk(nodes, is_inside):
        for node in nodes:
            if node.attr["_XlaMustCompile"].b:
                continue
            if is_inside and node.op not in bodies:
                yield node
            stays = node.op in CONTROL_FLOW and not node.attr["_lower_using_switch_merge"].b
            called = [
                f.name for value in node.attr.values() for f in (value.func, *value.list.func)
            ]
            for name in {node.op, *called} & bodies.keys():
                yield from walk(bodies[name], is_inside or stays)

    return list(walk(graph_def.node, False))
