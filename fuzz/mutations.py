"""Damage to a file's bytes, from a slip of the hand to a cut-off download."""

import re

_TOKEN = re.compile(rb'"[^"\n]*"|-?\d+\.\d+(?:e[-+]?\d+)?|-?\d+|[%@#]?[A-Za-z_][\w.]*|\S')
_NUMBER = re.compile(rb"-?\d+")
NUMBERS = (
    *(
        0,
        0,
        1,
        1,
        2,
        3,
        4,
        5,
        7,
        8,
        16,
        -1,
        -1,
        -2,
        64,
        65537,
        2**31,
        2**32,
        2**63 - 1,
        2**63,
        2**64,
    ),
    *(-(2**63), 10**30, "9" * 5000, 0.5, 1.0, "1e9", "1e999", "nan", "inf", "0x10", "?", ""),
)
WORDS = (
    *(
        "true",
        "false",
        "null",
        "NaN",
        "[]",
        "{}",
        "[[]]",
        "()",
        '""',
        '"x"',
        "f32",
        "i1",
        "i4",
        "bf16",
    ),
    *(
        "index",
        "complex<f32>",
        "tensor<f32>",
        "tensor<*xf32>",
        "%0",
        "@main",
        "8:1",
        "2:0",
        "é",
        "\\",
    ),
    *('"\\FF"', '"\\ud800"', "-", ",", ":", "=", "[" * 3000, "(" * 200, "{" * 200, "\0", "\n"),
)


def _replace(pattern, choose):
    def mutate(rng, data):
        if not (matches := list(pattern.finditer(data))):
            return data
        match = rng.choice(matches)
        return data[: match.start()] + choose(rng, match[0], matches) + data[match.end() :]

    return mutate


def _one_of(choices):
    return lambda rng, *_: str(rng.choice(choices)).encode()


def _alike(rng, token, matches):
    """Another token of the file that starts in the same way, so that the syntax may survive."""
    kind = (token[:1].isalpha(), token[:1].isdigit(), token[:1].isalnum() or token[:1])
    firsts = ((m[0], m[0][:1]) for m in matches)
    return rng.choice(
        [t for t, c in firsts if (c.isalpha(), c.isdigit(), c.isalnum() or c) == kind]
    )


def _everywhere(rng, data):
    """Changes a number wherever it stands, so that types may still agree."""
    old = rng.choice(_NUMBER.findall(data) or [b"0"])
    new = _one_of(NUMBERS)(rng)
    return re.sub(rb"(?<![\dfi%])" + old + rb"(?!\d)", new, data)


def _lines(rng, data):
    lines = data.splitlines(keepends=True) or [b""]
    line = rng.choice(lines)
    if rng.random() < 0.7:
        lines.remove(line)
    if rng.random() < 0.6:
        lines.insert(rng.randint(0, len(lines)), line)
    return b"".join(lines)


def _bytes(rng, data):
    at = rng.randint(0, len(data))
    rest = rng.choice([b"", data[at + 1 :], data[at + 1 :], data[at + rng.randrange(40) :]])
    return data[:at] + rng.randbytes(rng.randrange(3)) + rest


_MUTATIONS = {
    _replace(_NUMBER, _one_of(NUMBERS)): 5,
    _replace(_TOKEN, _alike): 4,
    _replace(_TOKEN, _one_of(WORDS)): 3,
    _replace(_TOKEN, lambda rng, token, _: rng.choice([b"", token * 2, token.upper()])): 2,
    _everywhere: 3,
    _lines: 2,
    _bytes: 1,
}


def mutated(rng, data):
    count = rng.choice([1, 1, 1, 1, 2, 3])
    for mutate in rng.choices(list(_MUTATIONS), list(_MUTATIONS.values()), k=count):
        data = mutate(rng, data)
    return data
