"""The manual's table of features against jobs. Run `python -m tests.manual.feature_table` to regenerate it."""

import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pplci
from pplci.bayes.sampling import sample_posterior
from pplci.model.model_file import format_model_file
from tests.support.family_systems import load_system
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "models.md"
TABLE = re.compile(r"(?<=feature_table -->\n).*?(?=<!-- end of feature table)", re.DOTALL)
SUPPORTED, REFUSED = "yes", "no"
ROW_COUNT = 160
_BRIEF_SAMPLING = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "nuts_sampler": "pymc", "max_treedepth": 1}
"""Enough to run every step. Other tests check the draws."""


class Feature(NamedTuple):
    outcome: str
    """The fields of the node y in `load_system`, and any further nodes."""
    terms: str = ""
    interventions: tuple = ()
    read_options: dict | None = None
    """For `Dataset`."""
    has_graph: bool = True
    """Whether the analysis is given the true graph."""


FEATURES = {
    "A continuous family with a spline, an interaction and a shape predictor; hard and soft interventions": Feature(
        'noise = "gamma"\nvalues = { "x:z" = 0.2, "ns(z)" = [0, 0.3], "alpha.intercept" = 1, "alpha.weight[x]" = 0.3 }',
        " - z + x:z + ns(z, knots=[0], lower_bound=-2, upper_bound=2); alpha(y) ~ x",
        interventions=(pplci.Do("z", 60), pplci.Soft("x", 60)),
    ),
    "A categorical mediator and an ordinal outcome, with a covariate": Feature(
        """noise = "ordinal"
        values = { cutpoints = [0, 1], m = [1, -1] }
        [nodes.m]
        noise = "categorical"
        levels = ["a", "b", "c"]
        weights = { x = 0.5 }
        values = { "logit[c].weight[x]" = -0.5 }""",
        " + m; m ~ x",
        read_options={"covariates": "z"},
    ),
    "A censored outcome of a custom `Family`": Feature('noise = "Exponential"\ncensoring = { event = "observed" }'),
    "A count family with group terms": Feature(
        'noise = "poisson"\ngroups = { site = 8 }\nvalues = { "sd[site:intercept]" = 0.5 }', " + (1 | site)"
    ),
    "Measurement error": Feature("[nodes.z]\nstandard_error = 0.3"),
    "Mixed families on an unknown graph; hard and soft interventions": Feature(
        'noise = "gamma"', interventions=(pplci.Do("z", 60), pplci.Soft("x", 60)), has_graph=False
    ),
}


@dataclass
class Case:
    feature: Feature
    directory: Path
    model: pplci.Model
    data: pplci.Dataset

    @classmethod
    def build(cls, feature, directory):
        model = load_system(directory, feature.outcome, feature.terms)
        data = pplci.simulate(model, ROW_COUNT, feature.interventions)
        return cls(
            feature,
            directory,
            model,
            pplci.Dataset(data.to_frame(), **feature.read_options) if feature.read_options else data,
        )

    @property
    def assumed_model(self):
        return self.model if self.feature.has_graph else self.model.replace(graph=None)

    @property
    def methods(self):
        return ["auto", "split", *["lrt"] * self.feature.has_graph]

    @property
    def arguments(self):
        return self.data, "x", "y", self.assumed_model

    @cached_property
    def comparison(self):
        with mock.patch("pplci.api.compare.sample_posterior", _sample_briefly):
            comparison = pplci.compare(*self.arguments)
        assert set(self.methods) <= set(comparison.sets)
        assert comparison.posterior is not None
        return comparison


def _run_method(method):
    """`compare` solves each method as `effect` does, so its results are reused where there is a comparison."""

    def run(case):
        result = case.comparison.sets.get(method) or pplci.effect(*case.arguments, method=method)
        assert result.converged
        return result

    return run


def _sample_briefly(question, sampler, *_):
    return sample_posterior(
        question, sampler, draws=10, chains=1, tune=2, options=_BRIEF_SAMPLING if question.model.graph else {}
    )


def _write_report(case):
    case.comparison.report(case.directory / "report.html")
    return (case.directory / "report.html").read_text("utf-8")


def _run_study(case):
    (case.directory / "truth.toml").write_text(format_model_file(case.model.graph, case.model))
    (case.directory / "study.toml").write_text(
        f'[[settings]]\nmodel = "truth.toml"\nn = {ROW_COUNT}\n'
        f'methods = ["auto", "{case.methods[-1]}"]\npairs = [["x", "y"]]\n'
        f"replications = 1\nassume = {{ graph = {str(case.feature.has_graph).lower()}, noise = true }}\n"
    )
    results = pplci.run_study(case.directory / "study.toml", workers=1)
    if results["coverage"].isna().any():
        raise pplci.NotApplicableError("A method of the study does not apply.")
    return results


JOBS = {
    "`simulate`": lambda case: pplci.simulate(case.model, 50),
    "`auto`": _run_method("auto"),
    "`fit`": lambda case: pplci.fit(case.data, case.assumed_model),
    "`lrt`": _run_method("lrt"),
    "`split`": _run_method("split"),
    "`posterior`": lambda case: case.comparison.posterior,
    "`compare`": lambda case: case.comparison,
    "`check`": lambda case: pplci.check(case.data, case.assumed_model),
    "Reports": _write_report,
    "Studies": _run_study,
}


def run_cell(case, job):
    """Return the cell's text. Any error other than a refusal propagates."""
    try:
        assert str(JOBS[job](case))
    except pplci.NotApplicableError:
        return REFUSED
    return SUPPORTED


def read_table():
    """Return the manual's cells, by feature and job."""
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in TABLE.search(PAGE.read_text("utf-8"))[0].strip().splitlines()
    )
    return {name: dict(zip(header[1:], cells, strict=True)) for name, *cells in rows}


def write_table():
    rows = [["Feature", *JOBS], ["---"] * (1 + len(JOBS))]
    for name, feature in FEATURES.items():
        with tempfile.TemporaryDirectory() as directory:
            case = Case.build(feature, Path(directory))
            rows.append([name, *(run_cell(case, job) for job in JOBS)])
        print(*rows[-1], flush=True)
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    PAGE.write_text(TABLE.sub(lambda _: f"\n{table}\n", PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    write_table()
