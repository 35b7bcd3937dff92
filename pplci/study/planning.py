"""Rank designs for the next experiment by simulating it."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial

import numpy as np
import pandas as pd

from pplci.api.model import Model, as_model
from pplci.api.screen import describe_model_limit, extract_pair_dataset, requires_screen
from pplci.dataset.dataset import Dataset
from pplci.diagnostics.model_check import ModelCheck, run_model_check
from pplci.errors import NotApplicableError, PplciError, check_keywords, format_names, require_count
from pplci.io.graphs.conversion import GraphLike
from pplci.methods.method import Method
from pplci.methods.runner import resolve_method
from pplci.names import as_names
from pplci.problem.estimand_checks import complete_estimand
from pplci.problem.question import Question
from pplci.problem.requirements import (
    NEEDS_INDEPENDENT_OBSERVATIONS,
    NEEDS_NOISE_FAMILY,
    NEEDS_SIMPLE_SAMPLE,
    ProblemFeature,
    Requirements,
    Restriction,
)
from pplci.progress import count_steps, show_progress, track_progress
from pplci.results.plan import Plan
from pplci.simulation.interventions import Arm, Do
from pplci.simulation.system import System, extract_assumptions
from pplci.study.design_simulation import (
    SCREEN_NOTE,
    CostLimitedDesigns,
    DesignSimulation,
    ScreenResampling,
    SystemSimulation,
)
from pplci.study.designs import CandidateDesigns, DesignFactory, DesignOptions, ValueOptions, as_numbers, scale_designs
from pplci.study.pilot import draw_pilot_systems
from pplci.study.sample_size import Goal, find_min_row_count

_REQUIREMENTS = Requirements(
    "plan",
    (
        NEEDS_NOISE_FAMILY,
        Restriction(
            ProblemFeature.LATENT_VARIABLES,
            "a pilot cannot settle how strong the latent confounders are. Plan from a model with true weights instead",
        ),
        Restriction(
            ProblemFeature.UNDIRECTED_EDGES, "it needs every edge of a declared graph to be directed, or no graph"
        ),
        NEEDS_INDEPENDENT_OBSERVATIONS,
        *NEEDS_SIMPLE_SAMPLE,
        Restriction(
            ProblemFeature.COVARIATES,
            "the new rows' covariates are not known. Plan from the pilot's fit, which holds them at their means",
        ),
    ),
)
_REFERENCE_ROW_COUNT = 20_000
"""Without a pilot, this many simulated rows give each variable's usual range to about 1%."""
_INITIAL_ROW_COUNT, _GROWTH_FACTOR, _DEFAULT_MAX_ROW_COUNT = 100, 4, 6_400
"""Every design is tried at each of these sizes until one meets the goal, so the largest sets the time."""


@check_keywords
def plan(
    source: Dataset | pd.DataFrame | GraphLike,
    cause: str,
    outcome: str,
    budget: int | None = None,
    model: GraphLike | None = None,
    *,
    width: float | None = None,
    power: float | None = None,
    targets: Sequence[str] | None = None,
    observational: Sequence[float] = (0.0, 0.5),
    limits: Mapping[str, tuple[float, float]] | None = None,
    spreads: Sequence[float] | None = None,
    values: Mapping[str, tuple[float, float]] | None = None,
    designs: Mapping[str, Sequence[Arm]] | None = None,
    method: str | Method = "auto",
    alpha: float = 0.05,
    contrast: tuple[float, float] | None = None,
    replications: int = 400,
    random_seed: int = 0,
) -> Plan:
    """Rank ways to spend new rows by the expected width of the set, or find how many rows a goal takes.

    Parameters
    ----------
    source
        Pilot data, from whose posterior systems are drawn and which join the new rows; or a model
        or graph with true parameters.
    cause, outcome
        The effect that the experiment is for.
    budget
        How many new rows can be taken. With a goal it is the most that are tried, by default 6,400.
    model
        What the analysis will assume. By default the graph is unknown, and the rest is as a true model declares.
    width, power
        The goal: an expected width of the set, a chance that it excludes 0, or both.
    targets
        The variables that can be intervened on. By default all can.
    observational
        The shares of observational rows to try.
    limits
        By variable, the lowest and highest value that can be set. By default a variable is set to its own levels if it
        has at most ten, and otherwise within its range in the pilot, or the central 95% of a model's values.
    spreads
        For normal do-values around a variable's mean instead: the multiples of its standard deviation to try. It does
        not apply to a variable that has limits or few levels.
    values
        By variable, the mean and standard deviation of normal do-values, in place of all those.
    designs
        Your own candidates in place of the default ones, as named lists of `Do` and `Soft`. With a goal, their
        rows give only the shares.
    method, alpha, contrast
        How each simulated experiment is analysed, as in `effect`.
    replications
        How many times each design is simulated. Of many designs, those significantly worse than the best stop early.
    random_seed
        The same seed gives the same plan.

    Returns
    -------
    Plan
        The designs, best first. With a goal, its `budget` is the number of rows found.

    Raises
    ------
    PplciError
        If an argument is outside its range, a design has more rows than the budget, or the method suits no design.

    Examples
    --------
    >>> designs = {"watch": [pplci.Do((), 200)], "set the cause": [pplci.Do("X1", 200, sd=2)]}
    >>> ranked = pplci.plan(pplci.Model.load("M2.1"), "X1", "X2", 200, designs=designs, replications=50)
    >>> list(ranked.designs)
    ['set the cause', 'watch']
    >>> pplci.plan(pplci.Model.load("M2.1"), "X1", "X2", width=0.3, targets=["X1"], limits={"X1": (-1, 1)}).budget
    1...
    """
    goal = Goal(width, power)
    goal.require_valid()
    if budget is None and not any(goal):
        raise PplciError("Give a budget of rows, or the width or power for which to find the number of rows.")
    max_row_count = _DEFAULT_MAX_ROW_COUNT if budget is None else budget
    require_count("budget", max_row_count, 3, 10_000_000)
    require_count("replications", replications, 10, 1_000_000)
    shares = as_numbers("observational", observational)
    if not all(0 <= share < 1 for share in shares):
        raise PplciError(f"The observational shares must be at least 0 and below 1, not {observational!r}.")
    intervention_values = ValueOptions(
        limits or {}, values or {}, None if spreads is None else as_numbers("spreads", spreads)
    )
    solver = resolve_method(method)

    def pose(data: Dataset, assumed: GraphLike | None) -> Question:
        pairs = [(cause, outcome)]
        return complete_estimand(
            Question.pose(data, pairs, as_model(assumed), alpha=alpha, random_seed=random_seed, contrast=contrast)
        )

    notes: list[str] = []

    def build_plan(simulation: DesignSimulation, build_designs: DesignFactory, check: ModelCheck | None) -> Plan:
        with count_steps("Planning", 1 + any(goal)) as step:
            rows, is_met = max_row_count, None
            if any(goal):
                rows, is_met = _find_row_count(goal, simulation, build_designs, max_row_count)
                step()
            candidates = build_designs(rows)
            table, refused, stopping_counts = simulation.rank_designs(
                candidates, by_power=width is None and power is not None
            )
        notes.extend(build_designs.notes if isinstance(build_designs, CostLimitedDesigns) else ())
        counts = " or ".join(map(str, sorted(set(stopping_counts))))
        but = f" But {len(stopping_counts)} that were plainly behind stopped at {counts}." * bool(stopping_counts)
        notes.insert(0, f"Each design was simulated {replications:,} times, and analysed by {solver.name}.{but}")
        if refused:
            notes.append(
                f"These designs were left out, as {solver.name!r} cannot analyse them: {format_names(refused, 4)}."
            )
        ranked = {name: candidates[name] for name in table["design"]}
        return Plan(*simulation.question.names(0), rows, ranked, table, notes, check, str(goal) or None, is_met)

    if isinstance(source, Dataset) and requires_screen(source, cause, as_model(model)):
        if designs or values or limits or spreads or as_names(targets) not in ([], as_names(cause)):
            raise NotApplicableError(
                "From a screen, a plan can only repeat the cause's intervention. For other designs, "
                f"{describe_model_limit(source)}."
            )
        question = pose(extract_pair_dataset(source, (cause, outcome)), Model(confounding="any"))
        _REQUIREMENTS.check(question.problem.features & ~ProblemFeature.COVARIATES)
        follow_up = ScreenResampling(question, solver, replications)
        notes += [SCREEN_NOTE, *source.notes]
        return build_plan(follow_up, partial(follow_up.build_designs, shares=shares), None)

    def create_design_factory(question: Question, is_pilot: bool) -> DesignFactory:
        if designs:
            factory: DesignFactory = partial(scale_designs, designs, rescale=any(goal))
        else:
            factory = CandidateDesigns(question, DesignOptions(targets, shares, intervention_values, is_pilot))
        # Validate the designs before the posterior is sampled.
        factory(max_row_count)
        return factory

    pilot, check = None, None
    with show_progress("Planning"):
        if isinstance(source, Dataset | pd.DataFrame):
            question = pose(source, model)
            _REQUIREMENTS.check(question.problem.features)
            pilot, build_designs = question.data, create_design_factory(question, is_pilot=True)
            systems, pilot_notes = draw_pilot_systems(question, replications)
            check = run_model_check(question.problem)
            notes += ["Systems were drawn from the pilot's posterior, and its rows join the new ones.", *pilot.notes]
            notes += pilot_notes
        else:
            systems = System.from_graph(source)
            reference = systems.draw([Do((), _REFERENCE_ROW_COUNT)], 1, np.random.default_rng(0))
            question = pose(reference, build_analysis_model(source) if model is None else model)
            build_designs = create_design_factory(question, is_pilot=False)
            told = "is not" if question.model.graph is None else "is"
            notes += [f"The analysis {told} told a graph.", *systems.notes]
        simulation = SystemSimulation(question, solver, replications, systems, pilot)
        return build_plan(
            simulation, build_designs if designs else CostLimitedDesigns(build_designs, simulation), check
        )


def build_analysis_model(truth: GraphLike) -> Model:
    """What a true model assumes. Its graph is left out, unless no method could then analyse its rows."""
    assumptions = extract_assumptions(truth)
    model = Model().replace(**{field.name: getattr(assumptions, field.name) for field in fields(assumptions)})
    if not model.linear or model.has_latent_variables:
        return model
    return model.replace(graph=None, priors=replace(model.priors, edges={}))


def _find_row_count(
    goal: Goal, simulation: DesignSimulation, build_designs: DesignFactory, max_row_count: int
) -> tuple[int, bool]:
    """The smallest row count at which the best design meets `goal`, or else `max_row_count`; and whether it does."""

    def is_sufficient(design: str, rows: int) -> bool:
        try:
            return goal.is_met(simulation.simulate_design(build_designs(rows)[design]))
        except NotApplicableError:  # A method may refuse very few rows.
            return False

    sizes = [min(_INITIAL_ROW_COUNT, max_row_count)]
    while sizes[-1] < max_row_count:
        sizes.append(min(_GROWTH_FACTOR * sizes[-1], max_row_count))
    for rows in track_progress(sizes, "Trying numbers of rows", len(sizes)):
        best = simulation.rank_designs(build_designs(rows), by_power=goal.width is None).table["design"][0]
        if is_sufficient(best, rows):
            return find_min_row_count(partial(is_sufficient, best), rows), True
    return max_row_count, False
