"""Run a program unchanged with the rules on, or show what they change."""

import importlib.util
import os
import runpy
import sys

import tfgrads

__all__: list[str] = []

_USAGE = """\
usage: python -m tfgrads                     compare stock's gradients with ours
       python -m tfgrads script.py [args]    run a script with the rules on
       python -m tfgrads -m module [args]    run a module with the rules on"""


def _main(arguments: list[str]) -> None:
    match arguments:
        case []:
            from tfgrads._showcase import comparison_table

            print(comparison_table())
        case ["-h" | "--help"]:
            print(_USAGE)
        case ["-m"]:
            _fail(f"-m needs a module name\n{_USAGE}")
        case ["-m", module, *rest]:
            _run_module(module, rest)
        case [option, *_] if option.startswith("-"):
            _fail(f"unknown option {option}\n{_USAGE}")
        case [script, *rest]:
            _run_script(script, rest)


def _run_module(module: str, arguments: list[str]) -> None:
    if module[:1] in ("", ".") or not importlib.util.find_spec(module.partition(".")[0]):
        _fail(f"no module named {module!r}", status=1)
    tfgrads.enable()
    sys.argv[:] = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _run_script(script: str, arguments: list[str]) -> None:
    if not os.path.exists(script):
        _fail(f"cannot open script {script!r}: no such file")
    tfgrads.enable()
    sys.argv[:] = [script, *arguments]
    # Python puts a script's folder on the path where, for `-m`, it put the working directory.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


def _fail(message: str, status: int = 2) -> None:
    print(f"tfgrads: {message}", file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    _main(sys.argv[1:])
