"""The unit of a study's work, and the checkpoint file from which an interrupted study resumes.

A task is one batch of one setting. Its seed depends on its content, and not on the worker that runs it.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from pplci.diagnostics.model_check import is_model_rejected
from pplci.errors import BudgetError, NotApplicableError, PplciError
from pplci.methods.method import Method
from pplci.methods.runner import run_method
from pplci.study.scores import compute_scores
from pplci.study.setting import Setting, compute_digest
from pplci.version import __version__

TaskResult = dict[str, list[list[float]] | str]
"""By method, its scores as lists, or the reason that it does not apply."""


@dataclass(frozen=True)
class Task:
    setting: Setting
    methods: list[Method]
    alpha: float
    random_seed: int
    batch_index: int
    replicates: int
    version: str = __version__
    """Of the pplci that made it."""

    @cached_property
    def key(self) -> str:
        """A digest of everything that determines the result."""
        fields = self.setting.fields
        analysis_fields = {
            "assume": fields.assume.model_dump(),
            "pairs": fields.pairs,
            "contrast": fields.contrast,
            "check": fields.check,
        }
        return compute_digest(
            self.version,
            self.setting.data_key,
            analysis_fields,
            [method.name for method in self.methods],
            self.alpha,
            self.random_seed,
            self.batch_index,
            self.replicates,
        )


def run_task(task: Task) -> tuple[str, TaskResult]:
    """Draw the task's batch, and score every method on it. Return the task's key and its result."""
    if task.version != __version__:  # A worker may join after the cluster was checked.
        raise PplciError(f"A worker has pplci {__version__}. Install pplci {task.version} there, as it is here.")
    rng = np.random.default_rng([task.random_seed, int(task.setting.data_key, 16), task.batch_index])
    question, pose_for_method, true_effects = task.setting.draw(task.replicates, task.alpha, rng)
    failed = is_model_rejected(question.problem)[:, None] if task.setting.fields.check else False
    result: TaskResult = {}
    for method in task.methods:
        try:
            answer = run_method(method, pose_for_method(method))
            result[method.name] = compute_scores(answer, true_effects, failed).tolist()
        except (NotApplicableError, BudgetError) as error:
            result[method.name] = str(error)
    return task.key, result


RESUME_ADVICE = "Run the study again with the same output directory, and it goes on where it stopped."


class Checkpoint:
    """One JSON line for each task. A key depends on all inputs of the task, so stale lines are harmless."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.results: dict[str, TaskResult] = {}
        if path is None or not path.exists():
            return
        for line in path.read_bytes().splitlines():
            # A killed process can truncate the last line. That task runs again.
            with suppress(ValueError, TypeError):
                key, result = json.loads(line)
                self.results[key] = result

    def record(self, finished: Iterable[tuple[str, TaskResult]]) -> None:
        """Store each result as soon as it arrives."""
        for key, result in finished:
            self.results[key] = result
            if self._path is None:
                continue
            try:
                with self._path.open("a", encoding="utf-8") as file:
                    # The line break comes first, to terminate a truncated line.
                    file.write("\n" + json.dumps([key, result]))
            except OSError as error:
                raise PplciError(f"Cannot write {self._path}: {error.strerror}. {RESUME_ADVICE}") from error
