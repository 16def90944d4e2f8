import inspect


def line_of(f, marker="# here"):
    lines, start = inspect.getsourcelines(f)
    return start + next(i for i, line in enumerate(lines) if marker in line)
