"""Average-linkage hierarchical clustering. Importing SciPy's would add 0.25 s to every start."""

import numpy as np

from suel.arrays import Floats, Ints


def compute_average_linkage(similarity: Floats) -> tuple[Ints, Floats]:
    """Cluster M items by average linkage on `similarity` (M, M), by nearest-neighbour chain.

    The time is O(M²).

    Returns:
        The merges (M − 1, 2), each a pair (surviving cluster, absorbed cluster), and the
        similarity (M − 1,) of each merge, both sorted from the most similar to the least.
    """
    similarity = similarity.copy()
    np.fill_diagonal(similarity, -np.inf)
    sizes = np.ones(len(similarity))
    chain: list[int] = []
    merges: list[tuple[int, int]] = []
    merge_similarities = []
    while len(merges) < len(sizes) - 1:
        chain = chain or [int(sizes.argmax())]
        i = chain[-1]
        nearest = int(similarity[i].argmax())
        if len(chain) == 1 or similarity[i, nearest] > similarity[i, chain[-2]]:
            chain.append(nearest)
            continue
        # The last two clusters of the chain are mutual nearest neighbours, so i absorbs j.
        j = chain[-2]
        chain = chain[:-2]
        merges.append((i, j))
        merge_similarities.append(similarity[i, j])
        merged = (sizes[i] * similarity[i] + sizes[j] * similarity[j]) / (sizes[i] + sizes[j])
        similarity[i] = similarity[:, i] = merged
        similarity[j] = similarity[:, j] = -np.inf
        sizes[i] += sizes[j]
        sizes[j] = 0
    order = np.argsort(-np.array(merge_similarities), kind="stable")
    return np.array(merges)[order], np.array(merge_similarities)[order]


def cut_dendrogram(merges: Ints, group_count: int) -> Ints:
    """Return the (M,) cluster labels after applying `merges` until `group_count` clusters remain.

    `merges` (M − 1, 2) is from `compute_average_linkage`. A label is the index of one member.
    """
    parents = np.arange(len(merges) + 1)
    surviving, absorbed = merges[: max(len(parents) - group_count, 0)].T
    parents[absorbed] = surviving
    # Pointer jumping, until every item points at the root of its cluster.
    while (parents != (grandparents := parents[parents])).any():
        parents = grandparents
    return parents
