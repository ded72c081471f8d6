# distutils: language = c++
"""Reads the lines of StableHLO that only repeat a known form with other names, as most do."""

from cpython.unicode cimport Py_UNICODE_ISALNUM, Py_UNICODE_ISDECIMAL

cdef object filled_tuple = tuple.__new__


cdef Py_ssize_t end_of_name(str line, Py_ssize_t at) except -1:
    """`at` is just after a `%`. This matches what `_VALUE` in `syntax.py` does."""
    cdef Py_ssize_t start = at, end = len(line)
    while at < end and (Py_UNICODE_ISALNUM(line[at]) or line[at] in "_.$-"):
        at += 1
    if start < at < end - 1 and line[at] == "#" and Py_UNICODE_ISDECIMAL(line[at + 1]):
        at += 1
        while at < end and Py_UNICODE_ISDECIMAL(line[at]):
            at += 1
    return at


cdef tuple without_names(str line):
    cdef Py_ssize_t at, done = 0
    cdef list names = [], pieces = []
    while (at := line.find("%", done)) >= 0:
        pieces.append(line[done:at])
        done = end_of_name(line, at + 1)
        if done == at + 1:
            return None, names
        names.append(line[at:done])
    pieces.append(line[done:])
    return "%".join(pieces), names


def read_repeats(list lines, Py_ssize_t at, dict forms, list statements, statement_type):
    cdef str line, location
    cdef list names
    while at < len(lines):
        line, location = (<str?>lines[at]).strip(), ""
        if '"' in line or "//" in line or line.endswith("{"):
            break
        if line.endswith(")") and (start := line.rfind(" loc(")) >= 0:
            line, location = line[:start], line[start + 5 : -1]
        text, names = without_names(line)
        if (form := forms.get(text)) is None:
            break
        at += 1
        fields = form, names[:1], names[1:], (), at, location, range(at - 1, at)
        statements.append(filled_tuple(statement_type, fields))
    return at
