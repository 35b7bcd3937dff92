"""The counterfactual variables that an interventional mean depends on. The g-formula integrates over them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pplci.model.estimand import InterventionScheme
from pplci.model.node import Node
from pplci.model.terms import Terms


class CounterfactualKey(NamedTuple):
    name: str
    is_nested: bool = False
    """Whether it is the value under the intervention that generates the mediators, as M(a') in Y(a, M(a'))."""


class CounterfactualStep(NamedTuple):
    """One evaluation of a node's mechanism."""

    key: CounterfactualKey
    node: Node
    parents: Mapping[str, CounterfactualKey]
    is_integrated: bool
    """Whether it enters something nonlinear. Otherwise its mean replaces it."""


class CounterfactualNetwork:
    """The ancestors of the outcome under an intervention. A node occurs twice if both worlds of a nested one read it.

    Attributes
    ----------
    settings
        The key of each row of `Estimand.intervention_table`.
    outcome_key
        The key whose mean is taken.
    steps
        The mechanisms to evaluate, in causal order.
    observed_names
        The non-descendants of the causes that the steps read, whose observed values are kept.
    cancelled_keys
        The descendants that add the same term to both means of a difference. Any constant may replace them.
    nonlinear_keys
        The variables that enter something nonlinear.
    has_effect
        Whether a path leads to the outcome from a setting that differs between the means.

    Examples
    --------
    >>> model = pplci.Model()
    >>> nodes = (model.get_node("x", ()), model.get_node("m", ["x"]), model.get_node("y", ["m"]))
    >>> CounterfactualNetwork(nodes, "x", "y", InterventionScheme(mediators=("m",), is_varied=(True, False))).has_effect
    False
    """

    def __init__(
        self,
        nodes: tuple[Node, ...],
        cause: str,
        outcome: str,
        scheme: InterventionScheme,
        observes: bool = False,
        unobserved: tuple[str, ...] = (),
    ) -> None:
        """`nodes` are in causal order. See `GFormula` for `observes` and `unobserved`."""
        self._nodes, causes = nodes, (cause, *scheme.other_causes)
        self.settings = [*map(CounterfactualKey, causes), *[CounterfactualKey(cause, True)] * bool(scheme.mediators)]
        affected = _find_descendants(nodes, causes)
        modeled = (
            _find_descendants(nodes, (*causes, outcome, *unobserved)) if observes else {each.name for each in nodes}
        )

        # What the cause reaches only through mediators has one value, that of the nested intervention.
        reached = _find_descendants(tuple(node for node in nodes if node.name not in scheme.mediators), causes)

        def get_key(name: str, is_nested: bool = False) -> CounterfactualKey:
            return CounterfactualKey(name, name in affected and (is_nested or name not in reached))

        candidates = {
            get_key(node.name, is_nested): (node, {name: get_key(name, is_nested) for name in node.parents})
            for node in nodes
            if node.name in modeled and node.name not in causes
            for is_nested in ((False, True) if scheme.mediators else (False,))
        }
        varied = {key for key, is_varied in zip(self.settings, scheme.is_varied, strict=True) if is_varied}
        for key, (_, parents) in candidates.items():
            if not varied.isdisjoint(parents.values()):
                varied.add(key)
        self.outcome_key = get_key(outcome)
        self.has_effect = self.outcome_key in varied

        needed, steps = {self.outcome_key}, []
        self.nonlinear_keys: set[CounterfactualKey] = set()
        self.cancelled_keys: list[CounterfactualKey] = []
        for key, (node, parents) in reversed(candidates.items()):
            if key not in needed:
                continue
            is_integrated = key in self.nonlinear_keys
            is_constant = key not in varied and key.name in affected and key.name != outcome
            if scheme.is_difference and is_constant and not is_integrated:
                self.cancelled_keys.append(key)
                continue
            steps.append(CounterfactualStep(key, node, parents, is_integrated))
            needed.update(parents.values())
            nonlinear_parents = node.parents if is_integrated else _list_nonlinear_parents(node)
            self.nonlinear_keys.update(parents.get(name, CounterfactualKey(name)) for name in nonlinear_parents)
        self.steps = steps[::-1]
        self.observed_names = tuple(
            node.name for node in nodes if node.name not in modeled and CounterfactualKey(node.name) in needed
        )

    def list_nodes(self, steps: Iterable[CounterfactualStep]) -> tuple[Node, ...]:
        """Return the nodes of `steps` in causal order, each once."""
        names = {step.key.name for step in steps}
        return tuple(node for node in self._nodes if node.name in names)

    def list_cross_world_names(self) -> list[str]:
        """Return the nodes whose joint distribution across both worlds the mean depends on. No data identify that."""
        integrated = {step.key for step in self.steps if step.is_integrated}
        return sorted(key.name for key in integrated if key.is_nested and CounterfactualKey(key.name) in integrated)


def _find_descendants(nodes: tuple[Node, ...], names: Iterable[str]) -> set[str]:
    """Return `names` and their descendants among `nodes`, which are in causal order."""
    descendants = set(names)
    for node in nodes:
        if not descendants.isdisjoint(node.parents):
            descendants.add(node.name)
    return descendants


def _list_nonlinear_parents(node: Node) -> list[str]:
    """Return the parents in which the node's conditional mean may be other than a constant multiple plus a rest."""
    terms = node.mechanism
    if not node.family.additive or not isinstance(terms, Terms):
        return [] if node.has_linear_mean else list(node.parents)
    is_plain = [len(term) == 1 and term[0].variable and not term[0].function for term in terms.terms]
    curved = tuple(term for term, plain in zip(terms.terms, is_plain, strict=True) if not plain)
    return list(Terms(curved, offsets=terms.offsets).names)
