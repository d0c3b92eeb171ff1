"""Exact min-sum belief propagation on a tree."""

import numpy as np
from numba import njit


@njit(cache=True, fastmath=True, nogil=True)
def run_min_sum(parents: np.ndarray, unary: np.ndarray, pairwise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (nodes,) minimum-energy states and the (nodes, states) min-marginal energies.

    `parents` is (nodes,): node 0 is the root, and every parent precedes its children. `unary` is (nodes, states).
    `pairwise[n, a, b]` is the cost of node n in state b when its parent is in state a. All costs must be finite.
    """
    node_count, state_count = unary.shape
    beliefs = unary.copy()

    # Pass messages from the leaves to the root.
    upward_messages = np.zeros_like(unary)
    for node in range(node_count - 1, 0, -1):
        for parent_state in range(state_count):
            min_cost = pairwise[node, parent_state, 0] + beliefs[node, 0]
            for state in range(state_count):
                min_cost = min(min_cost, pairwise[node, parent_state, state] + beliefs[node, state])
            upward_messages[node, parent_state] = min_cost
            beliefs[parents[node], parent_state] += min_cost

    # Backtrack, and pass messages from the root to the leaves.
    best_states = np.zeros(node_count, np.int64)
    best_states[0] = beliefs[0].argmin()
    for node in range(1, node_count):
        parent = parents[node]
        best_states[node] = (pairwise[node, best_states[parent]] + beliefs[node]).argmin()
        message = pairwise[node, 0] + (beliefs[parent, 0] - upward_messages[node, 0])
        for parent_state in range(1, state_count):
            cost_outside_subtree = beliefs[parent, parent_state] - upward_messages[node, parent_state]
            for state in range(state_count):
                message[state] = min(message[state], pairwise[node, parent_state, state] + cost_outside_subtree)
        for state in range(state_count):
            beliefs[node, state] += message[state]
    return best_states, beliefs
