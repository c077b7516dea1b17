"""``dW[relation]``: over the relation's rows, the sum of ``outer(sum of X[source], dY[row])``.

A relation's rows are cut into stages, and its stages into chunks. Each chunk has a partial sum of
its own, so a few relations still fill a GPU, and nothing is atomic.
"""
