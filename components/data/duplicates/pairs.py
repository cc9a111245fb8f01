"""Array operations on pairs of indices and on the connected components that they form."""

import numpy as np
from scipy.sparse import coo_array, csgraph


def label_connected_components(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Returns the component id of each node of the undirected graph whose edges are `pairs`, of shape (n, 2)."""
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1]


def get_component_sizes(component_ids: np.ndarray) -> np.ndarray:
    """Returns, for each node, the number of nodes in its component."""
    return np.bincount(component_ids)[component_ids]


def get_first_indices(component_ids: np.ndarray) -> np.ndarray:
    """Returns the index of the first node of each component, in ascending order."""
    return np.sort(np.unique(component_ids, return_index=True)[1])


def rank_within_groups(group_ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns each value's rank within its group, from 0 for the lowest. Ties are ranked by index."""
    order = np.lexsort((values, group_ids))
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(group_ids[order], group_ids[order])
    return ranks


def encode_pair_keys(pairs: np.ndarray) -> np.ndarray:
    """Returns an int64 key for each pair, which does not depend on the order of its two indices."""
    return pairs.min(1).astype(np.int64) << 32 | pairs.max(1)
