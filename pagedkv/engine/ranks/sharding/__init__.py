"""How a model is cut into one part for each rank.

    q, k, v, gate, up    by outputs    each rank has some heads, or some of the MLP's width
    o, down              by inputs     so each has a term of the result, and the ranks add them up
    embedding, head      by tokens

Every rank has the same shapes, and so the same kernels and graphs. Zeros fill what is left over.
"""
