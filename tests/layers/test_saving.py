"""Models that users have saved must open in every later release.

Never regenerate a file under saved/. When a layer gains a setting, give it a default that keeps the
old behaviour, and add a file.
"""

import json
import pathlib
import zipfile

import keras
import numpy as np
import pytest

from tfgrads.layers import ActivationSummary, DenseLocalReparameterization

FIRST_RELEASE = pathlib.Path(__file__).parent / "saved" / "0.1.0.keras"
SETTINGS = {
    "hidden": {
        "units": 2,
        "activation": "relu",
        "use_bias": True,
        "prior_stddev": 2.0,
        "initial_stddev": 0.25,
        "kl_weight": 0.125,
        "seed": 3,
    },
    "watched": {"activation": "tanh", "saturation_slope": 0.5},
}
MEAN, LOG_STDDEV, BIAS = WEIGHTS = [
    np.array([[0.5, -1.0], [0.25, 2.0]]),
    np.array([[-20.0, -21.0], [-22.0, -23.0]]),
    np.array([0.125, -0.5]),
]


def build():
    hidden = DenseLocalReparameterization(name="hidden", **SETTINGS["hidden"])
    watched = ActivationSummary(name="watched", **SETTINGS["watched"])
    model = keras.Sequential([keras.Input([2]), hidden, watched])
    model.set_weights(WEIGHTS)
    return model


@pytest.fixture(params=["first release", "now"])
def saved(request, tmp_path):
    if request.param == "first release":
        return FIRST_RELEASE
    build().save(tmp_path / "model.keras")
    return tmp_path / "model.keras"


def test_a_saved_model_opens_whole(saved):
    model = keras.saving.load_model(saved)
    assert list(map(type, model.layers)) == [DenseLocalReparameterization, ActivationSummary]
    for name, settings in SETTINGS.items():
        assert settings.items() <= model.get_layer(name).get_config().items()
    for found, expected in zip(model.get_weights(), WEIGHTS, strict=True):
        np.testing.assert_array_equal(found, expected)
    x = np.array([[1.0, 0.5], [-1.0, 1.0]])
    np.testing.assert_allclose(model(x), np.tanh(np.maximum(x @ MEAN + BIAS, 0)), atol=1e-6)
    kl = (np.log(2) - LOG_STDDEV + MEAN**2 / 8 - 0.5).sum()
    np.testing.assert_allclose(model.losses, [kl / 8], rtol=1e-6)


def test_files_name_only_what_is_public(saved):
    with zipfile.ZipFile(saved) as archive:
        layers = json.loads(archive.read("config.json"))["config"]["layers"][1:]
    assert [(layer["module"], layer["registered_name"]) for layer in layers] == [
        ("tfgrads.layers", "tfgrads>DenseLocalReparameterization"),
        ("tfgrads.layers", "tfgrads>ActivationSummary"),
    ]
