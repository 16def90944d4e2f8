"""Correct digits of special-function derivatives against mpmath, for us and each installed peer."""

import argparse
import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence

import mpmath as mp
import numpy as np
from accuracy_exact import Case, Wrt, cases
from accuracy_libraries import Library, installed


@dataclasses.dataclass(frozen=True)
class Setting:
    order: int
    dtype: str
    target: float  # The largest relative error that tfgrads allows itself.

    def __str__(self) -> str:
        return f"{('first', 'second')[self.order - 1]} derivative, {self.dtype}"


SETTINGS = Setting(1, "float32", 2e-5), Setting(1, "float64", 1e-10), Setting(2, "float64", 1e-8)
PLOTTED = "igamma in a", "gamma sample in alpha", "betainc in a", "zeta in s", "bessel_i0e in x"
NOTICEABLE_LEAD = 0.5  # In digits.


@dataclasses.dataclass(frozen=True)
class Score:
    """The correct digits at each point, from the worst of the partials taken there."""

    points: np.ndarray
    digits: np.ndarray

    @property
    def worst(self) -> float:
        return float(self.digits.min())


# By library and setting. A library that lacks the function is absent; None means no derivative.
Row = Mapping[str, Mapping[Setting, Score | None]]


def rounded_points(case: Case, dtype: str) -> np.ndarray:
    """The points in this dtype, less those that underflow or that round onto a domain's end."""
    exact = np.array(case.points)
    points = exact.astype(dtype)
    kept = (np.abs(points) >= np.finfo(dtype).tiny) & ((points != 1) | (exact == 1))
    return points[kept.all(1)]


def correct_digits(actual: np.ndarray, exact: np.ndarray, dtype: str) -> np.ndarray:
    """−log₁₀ of the relative error, from 0 up to the dtype's precision.

    Where the exact value is not a normal number of the dtype, any answer gets full marks.
    """
    limits = np.finfo(dtype)
    with np.errstate(all="ignore"):
        error = np.nan_to_num(np.abs((actual - exact) / exact), nan=1)
    counts = (np.abs(exact) >= limits.tiny) & (np.abs(exact) <= limits.max)
    return np.abs(np.log10(np.clip(np.where(counts, error, 0), float(limits.eps) / 2, 1)))


def measure(case: Case, index: int, libraries: Sequence[Library]) -> Row:
    row: dict[str, dict[Setting, Score | None]] = {
        library.name: {} for library in libraries if case.name in library.functions
    }
    for setting in SETTINGS:
        points = rounded_points(case, setting.dtype)
        seconds = [(index, other) for other in range(len(case.arguments))]
        exact: dict[Wrt, np.ndarray] = {
            wrt: np.array([float(case.exact(tuple(point), wrt)) for point in points.tolist()])
            for wrt in ([(index,)] if setting.order == 1 else seconds)
        }
        for library in (library for library in libraries if library.name in row):
            found = {wrt: library.derivative(case.name, wrt, list(points.T)) for wrt in exact}
            digits = [
                correct_digits(actual, exact[wrt], setting.dtype)
                for wrt, actual in found.items()
                if actual is not None
            ]
            row[library.name][setting] = Score(points, np.min(digits, 0)) if digits else None
    return row


def cell(scores: Mapping[Setting, Score | None]) -> str:
    if scores and not any(scores.values()):
        return "none"
    return " / ".join(f"{score.worst:.1f}" if score else "none" for score in scores.values())


def remarks(title: str, row: Row) -> Iterator[str]:
    """Where we miss our target, and where a peer is ahead."""
    for setting, ours in row["tfgrads"].items():
        assert ours is not None
        if ours.worst < -np.log10(setting.target):
            point = ours.points[ours.digits.argmin()].tolist()
            yield f"- Target missed: {title}, {setting}: {ours.worst:.1f} digits at {point}."
        ahead = [
            f"{name} {score.worst:.1f}"
            for name, scores in row.items()
            if (score := scores[setting]) and score.worst > ours.worst + NOTICEABLE_LEAD
        ]
        if ahead:
            yield f"- Peer ahead: {title}, {setting}: {', '.join(ahead)}, ours {ours.worst:.1f}."


def plot(rows: Mapping[str, Row], libraries: Sequence[Library], path: str) -> None:
    """The worst digits of first derivatives, against each function's first argument."""
    from matplotlib.figure import Figure

    titles = [title for title in PLOTTED if title in rows] or list(rows)
    figure = Figure(figsize=(2.6 * max(len(titles), 3), 5.6), layout="constrained")
    grid = figure.subplots(2, len(titles), sharex="col", sharey="row", squeeze=False)
    colors = "black", "#E69F00", "#009E73", "#0072B2", "#CC79A7"
    lines = {}
    for panels, setting in zip(grid, SETTINGS, strict=False):
        panels[0].set_ylabel(f"correct digits, {setting.dtype}")
        for panel, title in zip(panels, titles, strict=True):
            for library, color, marker in zip(libraries, colors, "os^xd", strict=False):
                if score := rows[title].get(library.name, {}).get(setting):
                    where = np.abs(score.points[:, 0])
                    xs = np.unique(where)
                    worst = [score.digits[where == x].min() for x in xs]
                    style = {"color": color, "marker": marker, "markersize": 3, "linewidth": 1.2}
                    [lines[library.name]] = panel.semilogx(xs, worst, **style)
            panel.grid(alpha=0.25)
    for top, bottom, title in zip(*grid, titles, strict=True):
        top.set_title(title)
        bottom.set_xlabel(title.rpartition(" in ")[2])
    names = [library.name for library in libraries if library.name in lines]
    handles = [lines[name] for name in names]
    figure.legend(handles, names, loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the functions whose name holds one of these")
    parser.add_argument("--fineness", type=int, default=1, help="multiplies the steps of each grid")
    parser.add_argument("--plot", metavar="PNG", help="also draw the digits; needs matplotlib")
    options = parser.parse_args()
    if options.fineness < 1:
        parser.error("--fineness must be at least 1")
    chosen = [c for c in cases(options.fineness) if any(n in c.name for n in options.names or [""])]
    if not chosen:
        parser.error(f"the functions are {', '.join(case.name for case in cases())}")

    libraries = installed()
    versions = [f"{library.name} {library.version}" for library in libraries[1:]]
    print(f"{', '.join(versions)}; mpmath {mp.__version__}.\n")
    print(f"Worst correct digits: {' / '.join(map(str, SETTINGS))}.\n")
    print(f"| derivative | {' | '.join(library.name for library in libraries)} |")
    print("| --- " * (len(libraries) + 1) + "|")
    rows = {}
    for case in chosen:
        for index, argument in enumerate(case.arguments[: case.rows]):
            title = f"{case.name} in {argument}"
            row = rows[title] = measure(case, index, libraries)
            cells = (cell(row.get(library.name, {})) for library in libraries)
            print(f"| {title} | {' | '.join(cells)} |", flush=True)
    found = [remark for title, row in rows.items() for remark in remarks(title, row)]
    print("", *found, sep="\n")
    if options.plot:
        plot(rows, libraries, options.plot)
    return any(remark.startswith("- Target missed") for remark in found)


if __name__ == "__main__":
    sys.exit(main())
