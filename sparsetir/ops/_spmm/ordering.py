"""An order of the rows in which those that read the same rows of ``X`` come close together."""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components

from sparsetir.formats import Format
from sparsetir.formats._entries import Entries
from sparsetir.runtime.arrays import frozen


def reordered(matrix: Format) -> tuple[Format, np.ndarray]:
    """The matrix with its rows in that order, and the number that each of them had."""
    entries = matrix._entries
    rows = _breadth_first(entries)
    lengths = entries.lengths[rows]
    indptr = np.append(0, lengths.cumsum())
    sources = np.repeat(entries.indptr[rows] - indptr[:-1], lengths) + np.arange(entries.nnz)
    arrays = (indptr, entries.indices[sources], entries.places()[sources])
    indptr, indices, order = (frozen(array, entries.idtype) for array in arrays)
    return Format(Entries(entries.shape, indptr, indices, order), matrix._given_values(), []), rows


def _breadth_first(entries: Entries) -> np.ndarray:
    """Through the graph that joins each row to its columns, which any shape has."""
    if not entries.nnz:
        return np.arange(entries.shape[0])
    parts = (np.ones(entries.nnz, bool), entries.indices.copy(), entries.indptr.copy())
    pattern = scipy.sparse.csr_array(parts, entries.shape)
    graph = scipy.sparse.block_array([[None, pattern], [pattern.T, None]], format="csr")
    _, firsts = np.unique(connected_components(graph, directed=False)[1], return_index=True)
    # One more node leads to every component. Cuthill-McKee takes quadratic time at a hub.
    root = graph.shape[0]
    indices, indptr = np.append(graph.indices, firsts), np.append(graph.indptr, 0).astype(np.int64)
    indptr[-1] = indices.size
    graph = scipy.sparse.csr_array((np.ones(indices.size), indices, indptr), (root + 1, root + 1))
    visited = breadth_first_order(graph, root, return_predecessors=False)
    return visited[visited < entries.shape[0]]
