import pytest

from fuzz.readers import READERS, check, random_file


@pytest.fixture(params=READERS)
def reader(request):
    if request.param == "stablehlo":
        pytest.importorskip("jax")
    return request.param


def test_clean_files_are_read(reader):
    for number in range(1, 7):
        assert check(reader, READERS[reader][0](number).encode()) == ("read", "")


def test_damaged_files_give_a_located_error_or_a_right_result(reader):
    outcomes = {seed: check(reader, random_file(reader, seed)) for seed in range(150)}
    assert not {seed: outcome for seed, outcome in outcomes.items() if outcome.failed}
    assert {outcome.kind for outcome in outcomes.values()} == {"read", "refused"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_saved_on_windows_read_as_clean_ones(reader, encoding):
    text = READERS[reader][0](1).replace("\n", "\r\n")
    assert check(reader, text.encode(encoding)) == ("read", "")
