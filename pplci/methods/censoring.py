"""The default's answer where the effect depends on values that censoring hides in every row."""

from dataclasses import dataclass

from pplci.answers.assumptions import AssumptionSet, SolvedPair, describe_graph
from pplci.answers.candidates import Inversion
from pplci.methods.method import InvertedTest, build_unconstrained_inversion
from pplci.model.families import Censored
from pplci.problem.problem import Problem
from pplci.problem.question import Question


def _list_assumptions(pair: SolvedPair) -> list[str]:
    return [describe_graph(pair.question.model)]


@dataclass(frozen=True)
class UnidentifiedTail(InvertedTest):
    """Rules out no effect: any mean is possible without a family for the values beyond the bounds."""

    name = "unidentified tail"

    def get_assumptions(self, problem: Problem) -> AssumptionSet:
        return AssumptionSet("the graph", _list_assumptions, "graph", requires_model=False)

    def solves_estimand(self, question: Question) -> bool:
        return True

    def build_inversion(self, question: Question) -> Inversion:
        families = {node.name: node.family for node in question.problem.nodes if isinstance(node.family, Censored)}
        outcome = question.names(0)[1]
        name = outcome if outcome in families else next(iter(families))
        function = "max" if list(families[name].options) == ["lower"] else "min"
        return build_unconstrained_inversion(
            question,
            f"The method 'lrt' takes the values of {name!r} beyond its bounds from the declared family, and the "
            f"outcome '{function}({name}, LIMIT)' gives a restricted mean, which needs none. "
            "No row shows those values.",
        )
