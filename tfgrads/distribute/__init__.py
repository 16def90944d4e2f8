"""Gradients of a model whose values are split across the replicas of a `tf.distribute` strategy."""

from tfgrads.distribute._collectives import pbroadcast, psum
from tfgrads.distribute._sharding import sharded_log_prob_parts

__all__ = ["pbroadcast", "psum", "sharded_log_prob_parts"]
