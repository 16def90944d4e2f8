import math
import sys

import pytest

from tests.support.process import python
from tfgrads import __main__ as command
from tfgrads import _showcase

PROGRAM = """
import pickle, sys
import tensorflow as tf
import neighbour

class Point: pass
pickle.loads(pickle.dumps(Point()))
tf.config.threading.set_inter_op_parallelism_threads(1)  # Fails once TensorFlow has started.
x = tf.Variable(0.0)
with tf.GradientTape() as tape:
    y = tf.sqrt(x * x)
print(__name__, sys.argv[1:], float(tape.gradient(y, x)))
sys.exit(7)
"""


@pytest.mark.slow
@pytest.mark.parametrize("as_module", [False, True])
def test_runs_a_program_unchanged_with_the_rules_on(tmp_path, as_module):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    target = ["-m", "program"] if as_module else [tmp_path / "program.py"]
    folder = tmp_path if as_module else tmp_path.parent
    done = python("-m", "tfgrads", *target, "-m", "--help", cwd=folder, status=7)
    assert done.stdout == "__main__ ['-m', '--help'] 0.0\n"


def test_an_exception_reaches_the_caller(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "broken.py").write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        command._main([str(tmp_path / "broken.py")])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["absent.py"], 2, "'absent.py': no such file"),
        (["-m", "absent"], 1, "no module named 'absent'"),
        (["-m"], 2, "needs a module name"),
        (["--fast"], 2, "unknown option --fast"),
    ],
)
def test_bad_arguments(arguments, status, message):
    assert message in python("-m", "tfgrads", *arguments, status=status).stderr


@pytest.mark.slow
def test_serves_as_a_pytest_plugin(tmp_path):
    (tmp_path / "test_it.py").write_text("import tfgrads\ndef test(): assert tfgrads.is_enabled()")
    assert "1 passed" in python("-m", "pytest", "-p", "tfgrads.register", cwd=tmp_path).stdout


def test_the_table_has_a_line_for_each_example(capsys):
    command._main([])
    header, _, *lines = capsys.readouterr().out.splitlines()
    assert header.split()[-2:] == ["tfgrads", "exact"]
    assert len(lines) == len(_showcase.examples())


@pytest.mark.parametrize("example", _showcase.examples(), ids=lambda example: example.expression)
def test_each_example_is_one_that_only_we_get_right(example):
    def is_right(outcome):
        return outcome[-1].isdigit() and math.isclose(float(outcome), example.exact, rel_tol=2e-5)

    assert is_right(_showcase.outcome(example, on=True))
    assert not is_right(_showcase.outcome(example, on=False))
