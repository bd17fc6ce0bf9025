"""Says how the runs that a table or a figure treats as alike still differ: in code, or in packages."""

from hpcrl.results.comparison import Comparison
from hpcrl.results.env_code import env_code
from hpcrl.results.experiments import history
from hpcrl.store.packages import package_differences, summary, trained_with


def pooled_code(comparison: Comparison) -> list[str]:
    """Returns a caption's sentences on the versions of the code that --pool-code has put together."""
    methods = dict.fromkeys(
        cell.method for cell in comparison.cells if len({history(run)["code"] for run in cell.runs}) > 1
    )
    sentences = [f"Runs whose code differs are pooled as seeds in: {'; '.join(methods)}."] if methods else []
    for task in comparison.tasks:
        tracks = [track for cell in comparison.cells if cell.task == task for track in cell.tracks]
        if (versions := len({env_code(track).digest for track in tracks})) > 1:
            sentences.append(f"{task} pools {versions} versions of the env's code.")
    return sentences


def other_packages(comparison: Comparison) -> list[str]:
    """Returns notes on the cells whose seeds trained with different packages. Like cells share a note."""
    cells: dict[str, list[str]] = {}
    for cell in comparison.cells:
        if differences := package_differences([trained_with(run) for run in cell.runs]):
            cells.setdefault(summary(differences), []).append(f"{cell.method} on {cell.task}")
    return [
        f"The seeds of {'; '.join(names)} trained with different packages: {packages}."
        for packages, names in cells.items()
    ]
