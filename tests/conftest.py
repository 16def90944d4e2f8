import gc
import os
import random
import re

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# XLA rewrites and fuses as always, but LLVM does not optimize, which saves a third of each
# compilation. `XLA_FLAGS= ci/test` compiles as a user's program does, as `.ci/run` does for the
# slow tests.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import hypothesis
import keras
import pytest

import tfgrads

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
random.seed(0)  # For the models that are built on import.


# Tracing makes millions of long-lived objects, which the default setting scans again and again.
gc.set_threshold(50_000, 20, 20)

# A process compiles each kernel once, so tests whose names match the same pattern share a worker.
SHARED_KERNELS = {
    "zeta": "zeta|polygamma|digamma|lgamma",
    "gamma": "gamma|tests/random/|von_mises|survival|fisher|tail-functions|quantile",
    "beta": "betainc|test_beta",
    "bessel": "bessel",
}

# Whole tiers of tests are slow by their names, beside those that carry the mark.
SLOW = [
    # Compiling or saving a program. The machinery's own tests of that stay in every run.
    r"^(?!tests/(core/|transforms/|test_switch)).*::.*(xla|jit_compile(?!\W+false)|saved)",
    # Whole models.
    r"^tests/(examples|end_to_end)/",
    r"test_works_installed",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Without shared kernels, a worker takes a whole row of the op table, or a whole file."""
    for item in items:
        name = item.nodeid.lower()
        if any(re.search(pattern, name) for pattern in SLOW):
            item.add_marker(pytest.mark.slow)
        shared = (group for group, pattern in SHARED_KERNELS.items() if re.search(pattern, name))
        row = getattr(item, "callspec", None) and item.callspec.params.get("row_name")
        group = next(shared, row or name.split("::")[0])
        item.add_marker(pytest.mark.xdist_group(re.sub(r"\W", "_", group)))


def pytest_collection_finish():
    """Spare the garbage collector all that the imports and the collection have made."""
    gc.freeze()


@pytest.fixture(autouse=True)
def same_initial_weights():
    """Keras draws its initializers' seeds from Python's generator."""
    random.seed(0)


@pytest.fixture(autouse=True)
def rules_on():
    """Every test starts with the rules on, and whatever it switches is undone."""
    with tfgrads.enabled():
        yield


@pytest.fixture(params=[True, False], ids=["rules-on", "rules-off"])
def either_switch(request):
    """Run a test with the rules on, and again with them off."""
    with tfgrads.enabled(request.param):
        yield request.param


@pytest.fixture
def keras_in_double():
    before = keras.config.floatx()
    keras.config.set_floatx("float64")
    yield
    keras.config.set_floatx(before)
