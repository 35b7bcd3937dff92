"""Identification under latent confounding, against exact covariances and brute force on small random graphs."""

import itertools

import numpy as np
import pytest

from pplci.errors import ModelError
from pplci.graph.identification import (
    InterventionDesign,
    find_conditional_instruments,
    find_identifying_nodes,
    identify_effect,
    is_observationally_identified,
)
from pplci.graph.knowledge import BackgroundKnowledge
from pplci.graph.matrices import GraphMatrices, find_m_connected
from pplci.io.graphs.formats import parse_graph_text
from tests.support.mixed_graphs import System, generate_questions

# Random weights leave any coefficient that the graph does not force to 0 far above this.
TOLERANCE = 1e-9


def iterate_subsets(nodes):
    for size in range(nodes.sum() + 1):
        for indices in itertools.combinations(np.flatnonzero(nodes), size):
            yield np.isin(np.arange(len(nodes)), indices)


def compute_coefficients(covariance, response, regressors):
    fitted = np.zeros(len(covariance))
    fitted[regressors] = np.linalg.solve(covariance[regressors][:, regressors], covariance[regressors, response])
    return fitted


def compute_adjusted_effect(covariance, adjustment):
    coefficients = compute_coefficients(covariance, adjustment.response, adjustment.causes | adjustment.adjustment_set)
    return coefficients[adjustment.causes]


def compute_wald_ratios(covariance, cause, outcome, instruments, adjustment_set):
    """Each instrument's Wald ratio. NaN for one that is irrelevant to the cause."""
    first, reduced = (
        compute_coefficients(covariance, node, instruments | adjustment_set)[instruments] for node in (cause, outcome)
    )
    return reduced / np.where(np.abs(first) > TOLERANCE, first, np.nan)


def is_close(estimates, truth):
    return np.allclose(estimates, truth, rtol=0, atol=1e-7)


def get_other_nodes(graph, *nodes):
    return ~np.isin(np.arange(graph.node_count), nodes)


def test_separation_is_a_vanishing_coefficient():
    for graph, system, first, second in generate_questions(0, 60):
        covariance = system.covariance
        for given in iterate_subsets(get_other_nodes(graph, first, second)):
            vanishes = abs(compute_coefficients(covariance, second, given | graph.to_mask(first))[first]) < TOLERANCE
            assert find_m_connected(graph, graph.to_mask(first), given)[second] != vanishes


def test_every_strategy_recovers_the_effect_from_its_pooled_regimes():
    rng = np.random.default_rng(1)
    strategy_counts = dict.fromkeys(
        ["adjustment", "instruments", "front_door", "experimental_adjustments", "regime_instrument"], 0
    )
    for graph, system, cause, outcome in generate_questions(1, 600):
        targeted = rng.random((rng.integers(1, 6), graph.node_count)) < 0.2
        design = InterventionDesign(targeted, targeted & (rng.random(targeted.shape) < 0.7))
        covariances = np.array(
            [system.apply_intervention(*regime, rng).covariance for regime in zip(*design, strict=True)]
        )
        truth = system.effects[cause, outcome]
        identification = identify_effect(graph, cause, outcome, design)
        for name in strategy_counts:
            strategy_counts[name] += bool(getattr(identification, name))

        def pool_covariances(strategy, covariances=covariances, design=design):
            return covariances[design.select_regimes(strategy.invalidating_targets)].mean(axis=0)

        if adjustment := identification.adjustment:
            assert is_close(compute_adjusted_effect(pool_covariances(adjustment), adjustment), truth)
        for instrument, adjustment_set in find_conditional_instruments(graph, cause, outcome):
            ratios = compute_wald_ratios(system.covariance, cause, outcome, graph.to_mask(instrument), adjustment_set)
            assert is_close(ratios, truth)
        if joint := identification.instruments:
            query = (cause, outcome, joint.instruments, joint.adjustment_set)
            assert joint.instruments.any()
            assert is_close(compute_wald_ratios(system.covariance, *query), truth)
            estimates = compute_wald_ratios(pool_covariances(joint), *query)
            assert is_close(estimates[~np.isnan(estimates)], truth)
        if identification.front_door:
            to_mediators, to_outcome = identification.front_door
            first = [compute_adjusted_effect(pool_covariances(stage), stage).item() for stage in to_mediators]
            assert is_close(first @ compute_adjusted_effect(pool_covariances(to_outcome), to_outcome), truth)
        for _, adjustment, regimes in identification.experimental_adjustments:
            assert is_close(compute_adjusted_effect(covariances[regimes].mean(axis=0), adjustment), truth)
        if identification.regime_instrument:
            adjustment_set, invalidating_targets, relevant_targets = identification.regime_instrument
            residual_fits = [
                compute_coefficients(covariance, outcome, adjustment_set)
                - truth * compute_coefficients(covariance, cause, adjustment_set)
                for covariance in covariances[design.select_regimes(invalidating_targets)]
            ]
            assert is_close(residual_fits, residual_fits[0])
            # Given the adjustment set, a shift of a relevant target changes the outcome and the cause in this ratio.
            for shift in system.effects[relevant_targets]:
                in_cause, in_outcome = (
                    shift[node] - shift @ compute_coefficients(system.covariance, node, adjustment_set)
                    for node in (cause, outcome)
                )
                assert is_close(in_outcome / in_cause, truth)
    assert min(strategy_counts.values()) >= 20, strategy_counts


def compute_asymptotic_variance(covariance, cause, outcome, adjustment_set):
    def compute_residual_variance(response, regressors):
        explained_variance = compute_coefficients(covariance, response, regressors) @ covariance[response]
        return covariance[response, response] - explained_variance

    with_cause = adjustment_set | (np.arange(len(adjustment_set)) == cause)
    return compute_residual_variance(outcome, with_cause) / compute_residual_variance(cause, adjustment_set)


def test_an_adjustment_is_found_whenever_one_exists_and_beats_all_ancestors():
    for graph, system, cause, outcome in generate_questions(2, 250):
        covariance, truth = system.covariance, system.effects[cause, outcome]
        exists = any(
            is_close(compute_coefficients(covariance, outcome, adjustment_set | graph.to_mask(cause))[cause], truth)
            for adjustment_set in iterate_subsets(get_other_nodes(graph, cause, outcome))
        )
        adjustment = identify_effect(graph, cause, outcome).adjustment
        assert exists == (adjustment is not None)
        if adjustment:
            ancestors = graph.ancestor_matrix[:, outcome] & ~graph.ancestor_matrix[cause]
            optimal_variance, ancestor_variance = (
                compute_asymptotic_variance(covariance, cause, outcome, nodes)
                for nodes in (adjustment.adjustment_set, ancestors)
            )
            assert optimal_variance <= ancestor_variance + TOLERANCE


def test_without_confounders_the_adjustment_equals_that_of_a_dag():
    for graph, _, cause, outcome in generate_questions(3, 100):
        knowledge = BackgroundKnowledge.from_dag(graph.directed)
        adjustment = identify_effect(GraphMatrices(graph.directed), cause, outcome).adjustment
        assert np.array_equal(adjustment.adjustment_set, knowledge.find_optimal_adjustment_set(cause, outcome))
        assert np.array_equal(adjustment.invalidating_targets, knowledge.get_causal_nodes(cause, outcome))


def test_instruments_are_complete():
    for graph, system, cause, outcome in generate_questions(4, 200):
        covariance, truth = system.covariance, system.effects[cause, outcome]
        valid = [
            (instrument, adjustment_set | graph.to_mask(instrument))
            for instrument in np.flatnonzero(get_other_nodes(graph, cause, outcome))
            for adjustment_set in iterate_subsets(get_other_nodes(graph, cause, outcome, instrument))
            if is_close(
                compute_wald_ratios(covariance, cause, outcome, graph.to_mask(instrument), adjustment_set), truth
            )
        ]
        identification = identify_effect(graph, cause, outcome)
        before_cause = [
            (instrument, used) for instrument, used in valid if not (used & graph.ancestor_matrix[cause]).any()
        ]
        ancestral = {
            instrument
            for instrument, used in before_cause
            if graph.ancestor_matrix[used][:, [instrument, outcome]].any(1).all()
        }
        assert {candidate.instrument for candidate in find_conditional_instruments(graph, cause, outcome)} == ancestral
        assert bool(identification.instruments) == bool(before_cause)
        assert not valid or identification.instruments or identification.adjustment


def has_front_door(graph, system, cause, outcome):
    covariance = system.covariance

    def has_adjustment_set(causes, response):
        truth = System(system.weights * ~causes, system.noise).effects[causes, response]
        return any(
            is_close(compute_coefficients(covariance, response, causes | adjustment_set)[causes], truth)
            for adjustment_set in iterate_subsets(~causes & get_other_nodes(graph, response))
        )

    return any(
        abs(System(system.weights * ~mediators, system.noise).effects[cause, outcome]) < TOLERANCE
        and all(has_adjustment_set(graph.to_mask(cause), mediator) for mediator in np.flatnonzero(mediators))
        and has_adjustment_set(mediators, outcome)
        for mediators in iterate_subsets(get_other_nodes(graph, cause, outcome))
    )


def test_front_doors_are_complete():
    for graph, system, cause, outcome in generate_questions(5, 500):
        assert bool(identify_effect(graph, cause, outcome).front_door) == has_front_door(graph, system, cause, outcome)


def test_the_identification_predicate_agrees_with_the_strategies():
    for graph, _, cause, outcome in generate_questions(8, 100):
        assert (
            is_observationally_identified(graph, cause, outcome) == identify_effect(graph, cause, outcome).is_identified
        )


def test_projection_keeps_effects_and_separations():
    rng = np.random.default_rng(6)
    for full_graph, system, *_ in generate_questions(6, 100, largest=8):
        measured = rng.permutation(full_graph.node_count) < max(2, full_graph.node_count - 3)
        graph = full_graph.project(measured)
        assert np.array_equal(graph.ancestor_matrix, full_graph.ancestor_matrix[measured][:, measured])
        # The measured variables follow a system of their own, whose edges are the projection's.
        unmixing = np.linalg.inv(system.effects[measured][:, measured])
        noise = unmixing.T @ system.covariance[measured][:, measured] @ unmixing
        off_diagonal = ~np.eye(graph.node_count, dtype=bool)
        assert np.array_equal(graph.directed, (np.abs(unmixing) > TOLERANCE) & off_diagonal)
        assert np.array_equal(graph.bidirected, (np.abs(noise) > TOLERANCE) & off_diagonal)


def test_identifying_nodes_are_sound_and_complete():
    rng = np.random.default_rng(7)
    for full_graph, _, cause, outcome in generate_questions(7, 250):
        measured = (rng.random(full_graph.node_count) < 0.6) | ~get_other_nodes(full_graph, cause, outcome)

        def identify_given(nodes, design=None, full_graph=full_graph, pair=(cause, outcome)):
            return identify_effect(full_graph.project(nodes), *(int(nodes[:node].sum()) for node in pair), design)

        if identify_given(measured).is_identified:
            continue
        identifying = find_identifying_nodes(full_graph, measured, cause, outcome)
        assert identifying.randomise[cause]
        assert identifying.shift[cause]
        for node in range(full_graph.node_count):
            assert identifying.measure[node] == identify_given(measured | full_graph.to_mask(node)).is_identified
            targeted = np.array([np.zeros(full_graph.node_count, bool), full_graph.to_mask(node)])[:, measured]
            with_experiment = identify_given(measured, InterventionDesign(targeted, targeted))
            assert identifying.randomise[node] == bool(with_experiment.experimental_adjustments)
            assert identifying.shift[node] == bool(with_experiment.regime_instrument)


def parse_query(text):
    """The measured variables, and the arguments of a query about the effect of x on y."""
    graph = parse_graph_text(text)
    variables = graph.measured
    return np.array(variables), (graph.project(variables), variables.index("x"), variables.index("y"))


def identify_in_text(text):
    variables, query = parse_query(text)
    return variables, identify_effect(*query)


def test_the_textbook_graphs():
    variables, identification = identify_in_text("U [latent]; U -> x -> m -> y; U -> y")
    assert (identification.adjustment, identification.instruments) == (None, None)
    assert variables[identification.front_door.to_outcome.causes].tolist() == ["m"]
    assert variables[identification.front_door.to_outcome.adjustment_set].tolist() == ["x"]

    variables, query = parse_query("far -> z1 -> x -> y; z2 -> x; x <-> y; y <-> c1 -> z1; y <-> c2 -> z2")
    identification = identify_effect(*query)
    candidates = [candidate.instrument for candidate in find_conditional_instruments(*query)]
    assert variables[candidates].tolist() == ["far", "z1", "z2"]
    assert variables[identification.instruments.instruments].tolist() == ["z1", "z2"]
    assert variables[identification.instruments.adjustment_set].tolist() == ["c1", "c2"]

    variables, identification = identify_in_text("x -> y; x <-> m <-> y; proxy <-> y")
    assert variables[identification.adjustment.adjustment_set].tolist() == ["proxy"]

    assert not identify_in_text("x -> y; x <-> y")[1].is_identified
    assert identify_in_text("y -> x; x <-> y")[1].is_identified
    with pytest.raises(ModelError, match="x -- y has no direction"):
        identify_in_text("x -- y")
