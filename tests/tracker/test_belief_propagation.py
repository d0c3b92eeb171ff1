"""Min-sum belief propagation, compared with exhaustive search."""

from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fetaltrack.tracker.keypoints.belief_propagation import run_min_sum


@given(st.integers(1, 6), st.integers(1, 4), st.integers(0, 10**6))
def test_states_and_min_marginals_match_brute_force(node_count, state_count, seed):
    rng = np.random.default_rng(seed)
    parents = np.array([0, *(rng.integers(node) for node in range(1, node_count))])
    unary = rng.normal(size=(node_count, state_count))
    pairwise = rng.normal(size=(node_count, state_count, state_count))
    assignments = np.array(list(product(range(state_count), repeat=node_count)))
    nodes = np.arange(node_count)
    edge_costs = pairwise[nodes, assignments[:, parents], assignments][:, 1:]  # the root has no edge
    energies = unary[nodes, assignments].sum(1) + edge_costs.sum(1)

    states, beliefs = run_min_sum(parents, unary, pairwise)

    np.testing.assert_array_equal(states, assignments[energies.argmin()])
    min_marginals = [[energies[assignments[:, node] == state].min() for state in range(state_count)] for node in nodes]
    np.testing.assert_allclose(beliefs, min_marginals, atol=1e-9)
