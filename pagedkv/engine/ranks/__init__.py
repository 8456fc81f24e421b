"""Tensor parallel: one engine over several processes, each with a part of every layer.

Rank 0 is the engine as ever. The others have only a runner, and do to it what rank 0 does to its::

    rank 0   requests -> scheduler -> step -> runner -> tokens
                                       |        | sums, in the graphs
    rank r                             `----> runner

So one rank decides all that depends on time. See docs/tensor-parallel.md.
"""
