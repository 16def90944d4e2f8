import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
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


# Tracing makes millions of long-lived objects, which the default setting scans again and again.
gc.set_threshold(50_000, 20, 20)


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
