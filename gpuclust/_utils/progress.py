"""The progress bar behind every estimator's `verbose`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

AddProgressBar = Callable[[str, int | None], Callable[[], None]]


@contextmanager
def show_progress(verbose: int) -> Iterator[AddProgressBar]:
    """Yield ``add_bar(name, max_steps)``, which adds a bar on standard error and returns its callback."""
    if not verbose:
        yield lambda name, max_steps: lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True)) as bars:

        def add_bar(name: str, max_steps: int | None) -> Callable[[], None]:
            task = bars.add_task(name, total=max_steps)
            return lambda: bars.advance(task)

        yield add_bar
        for task in bars.tasks:  # a phase that converges early is shown as complete
            bars.update(task.id, total=task.completed)
