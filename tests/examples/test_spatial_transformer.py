import re

import numpy as np
import tensorflow as tf

from examples import spatial_transformer as example


def test_the_warp_turns_about_the_centre():
    image = np.arange(9, dtype="float32").reshape(1, 3, 3, 1)
    quarter_turn = tf.constant([[[0.0, -1, 0], [1, 0, 0]]])
    np.testing.assert_array_equal(example.warp(image, quarter_turn, 3), np.rot90(image, 1, (1, 2)))


def test_only_the_rules_learn_the_alignment(capsys):
    example.main()
    found = re.findall(r"gradient: (\d+), accuracy (\S+)", capsys.readouterr().out)
    (stock_missing, stock_accuracy), (missing, accuracy) = np.array(found, float)
    assert (stock_missing, missing) == (4, 0)
    assert accuracy > stock_accuracy + 0.15
