"""Run tasks on local cores or on a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import ExitStack
from typing import TYPE_CHECKING

from pplci.errors import PplciError, require_count
from pplci.study.tasks import RESUME_ADVICE, Task, TaskResult, run_task
from pplci.version import __version__

if TYPE_CHECKING:
    from distributed import Client

type Scheduler = str | Client
"""A Dask scheduler's address, or a client of it."""

_MAX_WORKER_COUNT = 4096
_CONNECT_TIMEOUT_SECONDS = 15
# joblib's workers outlive a study that is killed, until they have been idle for this long.
_IDLE_TIMEOUT_SECONDS = 15


def _run_on_dask(tasks: list[Task], scheduler: Scheduler) -> Iterator[tuple[str, TaskResult]]:
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError as error:
        raise PplciError("A scheduler needs Dask. Install pplci with its extra: pip install '.[dask]'.") from error
    with ExitStack() as stack:
        if isinstance(scheduler, str):
            try:
                client = stack.enter_context(Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS))
            except (OSError, ValueError) as error:
                raise PplciError(f"Cannot reach the Dask scheduler at {scheduler}: {error}") from error
        else:
            client = scheduler
        try:
            _require_same_version(client)
            # Dask runs a lost worker's tasks again elsewhere, and they give the same numbers.
            futures = client.map(run_task, tasks, pure=False)
            stack.callback(_cancel_futures, client, futures)
            for _, result in as_completed(futures, with_results=True, loop=client.loop):
                if not isinstance(result, tuple):  # A cancelled task's error comes back as its result.
                    raise CancelledError
                yield result
        except (CancelledError, KilledWorker, OSError) as error:
            raise PplciError(f"The Dask scheduler or its workers were lost. {RESUME_ADVICE}") from error


def _require_same_version(client: "Client") -> None:
    """The scheduler unpickles tasks too. Without pplci it could not even report that, so ask by a plain expression."""
    ask = "__import__('importlib.util').util.find_spec('pplci') and __import__('pplci').__version__"
    versions = {f"worker {address}": version for address, version in client.run(eval, ask, {}).items()}
    for node, version in ({"scheduler": client.run_on_scheduler(eval, ask, {})} | versions).items():
        if version != __version__:
            has = "no pplci" if version is None else f"pplci {version}"
            raise PplciError(f"The Dask {node} has {has}. Install pplci {__version__} there, as it is here.")


def _cancel_futures(client: "Client", futures: list) -> None:
    if client.status == "running":
        client.cancel(futures)


def _run_locally(tasks: list[Task], workers: int | None) -> Iterator[tuple[str, TaskResult]]:
    from joblib import Parallel, delayed

    all_cores = -1
    parallel = Parallel(
        workers or all_cores, return_as="generator_unordered", batch_size=1, idle_worker_timeout=_IDLE_TIMEOUT_SECONDS
    )
    try:
        yield from parallel(map(delayed(run_task), tasks))
    except BrokenExecutor as error:
        raise PplciError(
            f"A worker was killed, perhaps for lack of memory: try fewer workers. {RESUME_ADVICE}"
        ) from error


def run_tasks(tasks: list[Task], workers: int | None, scheduler: Scheduler | None) -> Iterator[tuple[str, TaskResult]]:
    """Yield the key and the result of each task, in order of completion."""
    if workers is not None:
        require_count("workers", workers, maximum=_MAX_WORKER_COUNT)
    if scheduler is not None:
        return _run_on_dask(tasks, scheduler)
    if workers == 1 or len(tasks) < 2:
        return map(run_task, tasks)
    return _run_locally(tasks, workers)
