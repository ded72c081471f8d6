from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.syntax import Statement

def read_repeats(
    lines: list[str],
    at: int,
    forms: dict[str, Form],
    statements: list[Statement],
    statement_type: type[Statement],
) -> int:
    """Appends the statements from line `at` on, for as long as each is a whole line with one of
    these forms, which have one result and no region. Returns the first line that is not."""
