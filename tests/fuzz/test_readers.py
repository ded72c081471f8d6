import pytest

from fuzz.readers import READERS, check, random_file

PACKAGES = {"stablehlo": "jax", "config": "transformers"}
PACKAGES |= dict.fromkeys(("manifest", "safetensors", "index"), "safetensors")
NO_TEXT_FILES = ("recipe", "safetensors")


@pytest.fixture(params=READERS)
def reader(request):
    if request.param in PACKAGES:
        pytest.importorskip(PACKAGES[request.param])
    return request.param


def test_clean_files_are_read(reader):
    for number in range(1, 3 if reader == "config" else 7):
        assert check(reader, READERS[reader].sample(number).encode()) == ("read", "")


def test_damaged_files_give_a_located_error_or_a_right_result(reader):
    seeds = range(max(READERS[reader].weight, 6))
    outcomes = {seed: check(reader, random_file(reader, seed)) for seed in seeds}
    assert not {seed: outcome for seed, outcome in outcomes.items() if outcome.failed}
    assert {outcome.kind for outcome in outcomes.values()} == {"read", "refused"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_saved_on_windows_read_as_clean_ones(reader, encoding):
    if reader in NO_TEXT_FILES:
        pytest.skip("no editor saves this")
    text = READERS[reader].sample(1).replace("\n", "\r\n")
    assert check(reader, text.encode(encoding)) == ("read", "")
