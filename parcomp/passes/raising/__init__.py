"""Recognises attention that is written out as products and a softmax.

`regions` follows a product to all that is computed from it, up to the next products. `formulas`
writes what those read as `polynomials`, and `matching` compares them with the polynomials of
attention and its gradients. `masks` finds the structure in what is hidden, and `emission` builds
the attention ops. `indices` follows dims through views, and `values` follows values through loops.
"""
