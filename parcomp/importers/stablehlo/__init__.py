"""Imports StableHLO text, with no need for JAX.

`syntax` reads the text, `inliner` runs it on a graph that simplifies as it grows (`graph`, `views`,
`algebra`) through one function for each op (`lowering`), and `emission` builds the module.
`rolling` keeps counted loops rolled, with the help of `counters`, `trips` and `loops`.
"""

from parcomp.importers.stablehlo.module import from_stablehlo

__all__ = ["from_stablehlo"]
