"""One progress bar for a job and all the loops nested in it."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

DELAY_SECONDS = 1.0
"""A shorter job shows no bar."""
_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_REFRESH_SECONDS = 10


@dataclass(eq=False)
class _Loop:
    label: str
    total: int | None
    start_time: float = field(default_factory=time.monotonic)
    step_count: int = 0
    displayed_fraction: float = 0.0


@dataclass
class _Job:
    label: str
    bar: Any
    """A `tqdm` from 0 to 1. Its elapsed time is the whole job's."""
    loops: list[_Loop] = field(default_factory=list)
    """Outermost first. The bar shows that loop, and the inner ones advance it within its current step."""

    def refresh(self) -> None:
        label, layout = self.label, "{desc} [{elapsed}]"
        if loops := self.loops.copy():
            outermost, fraction = loops[0], 0.0
            for loop in reversed(loops):
                fraction = (loop.step_count + fraction) / loop.total if loop.total else 0.0
            # A step may contain several loops in turn, and the bar never moves back.
            fraction = outermost.displayed_fraction = min(max(fraction, outermost.displayed_fraction), 1.0)
            label, self.bar.n = outermost.label, fraction
            if fraction:
                remaining_seconds = (time.monotonic() - outermost.start_time) * (1 - fraction) / fraction
                layout = f"{{l_bar}}{{bar}}| [{{elapsed}}<{self.bar.format_interval(remaining_seconds)}]"
        self.bar.desc, self.bar.bar_format = label, layout
        self.bar.update(0)

    def refresh_until(self, finished: threading.Event) -> None:
        """Keep the elapsed time current while the job has no steps to report, as during compilation."""
        while not finished.wait(self.bar.mininterval):
            self.refresh()


_job: _Job | None = None


@contextmanager
def show_progress(label: str, *, in_log: bool = False) -> Iterator[None]:
    """Give all loops in this context one bar, which shows `label` between them. Nested contexts have no effect.

    The bar appears on a terminal or in a notebook, and with `in_log` on any standard error stream.
    """
    global _job
    is_interactive = getattr(sys.stderr, "isatty", bool)() or "ipykernel" in sys.modules
    if _job is not None or not (is_interactive or in_log):
        yield
        return
    from tqdm import tqdm

    interval = _TERMINAL_REFRESH_SECONDS if is_interactive else _LOG_REFRESH_SECONDS
    finished = threading.Event()
    with tqdm(total=1, delay=DELAY_SECONDS, mininterval=interval, miniters=0, leave=not is_interactive) as bar:
        _job = _Job(label, bar)
        refresher = threading.Thread(target=_job.refresh_until, args=[finished], daemon=True)
        refresher.start()
        try:
            yield
        finally:
            _job = None
            finished.set()
            refresher.join()


@contextmanager
def hide_progress() -> Iterator[None]:
    """Clear the bar from the terminal while something else is printed."""
    if _job is None or _job.bar.leave:
        yield
        return
    with _job.bar.get_lock():
        _job.bar.clear()
        yield


@contextmanager
def count_steps(label: str, total: int | None = None, *, in_log: bool = False) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each of the `total` steps of a loop."""
    if total is not None and total < 2:
        yield lambda: None
        return
    with show_progress(label, in_log=in_log):
        if (job := _job) is None:
            yield lambda: None
            return
        loop = _Loop(label, total)

        def step() -> None:
            loop.step_count += 1
            job.refresh()

        job.loops.append(loop)
        try:
            yield step
        finally:
            job.loops.remove(loop)


def track_progress[Item](
    items: Iterable[Item], label: str, total: int | None = None, *, in_log: bool = False
) -> Iterator[Item]:
    """Yield `items`, and count each as a step."""
    with count_steps(label, total, in_log=in_log) as step:
        for item in items:
            yield item
            step()
