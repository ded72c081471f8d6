"""The solver's kernels, in Cython. `parcomp.solver` is their only caller."""
