"""Run a study, and write its table and figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pplci.answers.answer import Answer
from pplci.api.model import as_model
from pplci.api.posterior import posterior
from pplci.arrays import split_into_slices
from pplci.bayes.sampling import has_exact_posterior
from pplci.dataset.dataset import Dataset
from pplci.errors import BudgetError, ModelError, PplciError, check_keywords, require_count
from pplci.files import FilePath, read_declaration, require_writable, write_text
from pplci.methods.method import Method
from pplci.methods.runner import resolve_method
from pplci.model.toml_schema import parse_toml, validate_toml
from pplci.problem.question import Question
from pplci.progress import track_progress
from pplci.report.spreadsheet import format_csv
from pplci.study.outputs import build_results_table, require_known_columns, write_figures
from pplci.study.setting import Setting
from pplci.study.study_file import StudyFile
from pplci.study.tasks import Checkpoint, Task
from pplci.study.workers import Scheduler, run_tasks

MAX_TASKS = 1_000_000


@check_keywords
def run_study(
    study: FilePath | Mapping[str, object],
    out: FilePath | None = None,
    *,
    replications: int | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    extra_methods: Sequence[Method] = (),
) -> pd.DataFrame:
    """Measure the coverage and width of methods by simulation.

    The results depend on the study alone, and not on the workers or on whether it was stopped and resumed.

    Parameters
    ----------
    study
        A study file, or its content as a mapping.
    out
        A directory for `results.csv`, the figures, and the checkpoint file from which a stopped study resumes.
    replications
        In place of the study's own number, for every setting.
    workers
        How many local processes to use. By default there is one for each core.
    scheduler
        A Dask scheduler's address or a client, to use in place of local processes.
    extra_methods
        Your own methods, to run in every setting.

    Returns
    -------
    pd.DataFrame
        A row for each setting, pair and method, with `coverage`, `width` and `contains_zero` and their Monte Carlo
        errors. A method that does not apply has a `note` that says why.

    Raises
    ------
    ModelError
        If the study has a mistake or is too large. This shows before the work starts.
    PplciError
        If the directory cannot be written, or the scheduler cannot be reached.

    Examples
    --------
    >>> study = {"model": "M2.1", "n": [50, 200], "observational": 0.5, "replications": 200}
    >>> pplci.run_study(study, workers=1)[["n", "method", "replications", "coverage"]]
         n     method  replications  coverage
    0   50  two-stage           200     0.9...
    1  200  two-stage           200     0.9...
    """
    if replications is not None:
        require_count("replications", replications)
    path = None if isinstance(study, Mapping) else Path(study)
    try:
        declared = parse_toml(read_declaration(path), StudyFile) if path else validate_toml(study, StudyFile)
        require_known_columns(declared.figures)
        tasks_by_setting = _build_tasks(declared, path.parent if path else Path(), replications, extra_methods)
    except PplciError as error:
        raise ModelError(f"{path or 'The study'}: {error}") from error

    inputs = [path] if path else []
    directory = None if out is None else _create_output_directory(Path(out), inputs)
    checkpoint = Checkpoint(directory / "journal.jsonl" if directory else None)
    # Settings that differ only in their label share their tasks.
    distinct = {task.key: task for tasks in tasks_by_setting for task in tasks}
    pending = [task for key, task in distinct.items() if key not in checkpoint.results]
    checkpoint.record(track_progress(run_tasks(pending, workers, scheduler), "Simulating", len(pending), in_log=True))

    results = build_results_table(tasks_by_setting, checkpoint.results)
    if directory:
        write_text(directory / "results.csv", format_csv(results), inputs)
        write_figures(results, declared.figures, directory)
    return results


def _build_tasks(
    study: StudyFile, directory: Path, replications: int | None, extra_methods: Sequence[Method]
) -> list[list[Task]]:
    """The tasks of each setting."""
    tasks_by_setting = []
    full_batches = 0
    for fields in study.expand():
        setting = Setting(fields, directory)
        # One replicate is drawn now, so that an error is raised before the work starts.
        setting.draw(1, study.alpha, np.random.default_rng(0))
        methods = _resolve_methods(fields.methods, extra_methods)
        replicates = replications or fields.replications
        full_batches += replicates // setting.batch_size
        if full_batches > MAX_TASKS:
            raise BudgetError(f"The study has more than {MAX_TASKS:,} batches. Use fewer replications.")
        tasks = [
            Task(setting, methods, study.alpha, study.random_seed, number, span.stop - span.start)
            for number, span in enumerate(split_into_slices(replicates, setting.batch_size))
        ]
        tasks_by_setting.append(tasks)
    return tasks_by_setting


def _resolve_methods(names: list[str], extra_methods: Sequence[Method]) -> list[Method]:
    """The named methods, then the user's. One of the user's replaces any other of its name."""
    extra = {method.name: method for method in extra_methods}
    unregistered: dict[str, Method] = {"posterior": CredibleSets(), **extra}
    return [resolve_method(unregistered.get(name, name)) for name in dict.fromkeys([*names, *extra])]


def _create_output_directory(directory: Path, inputs: list[Path]) -> Path:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PplciError(f"Cannot create the directory {directory}: {error.strerror}.") from error
    require_writable(directory / "results.csv", inputs)
    return directory


class CredibleSets:
    name = "posterior"
    guarantee = "Bayesian"

    def objection(self, question: Question) -> str | None:
        return None if has_exact_posterior(question) else "a study takes only posteriors that need no NUTS"

    def solve(self, question: Question) -> Answer:
        def one_set(data: Dataset, cause: str, outcome: str) -> tuple[list[tuple[float, float]], bool]:
            credible_set = posterior(
                data,
                cause,
                outcome,
                as_model(question.model),
                alpha=question.alpha,
                random_seed=question.random_seed,
                sampler="exact",
            ).credible_set
            return credible_set.intervals, credible_set.structural_zero

        return Answer.collect(question, one_set)
