"""`--verify-diagnostics` with MLIR's comments."""

from pathlib import Path

import pytest

from tests.commands import SMALL, call


def check(above="", beside="", below="", pin="[[3, 1]]", more=""):
    Path("net.mlir").write_text(f"""\
func.func @main(%x: tensor<6x6xf32>) -> tensor<6x6xf32> {{
  {above}
  %act = nn.relu %x strategy {pin} : (tensor<6x6xf32>) -> tensor<6x6xf32> {beside}
  {below}
  func.return %act : tensor<6x6xf32>
}}
{more}""")
    split = "--split-input-file" if more else ""
    return call(f"parcomp-opt net.mlir -p search-strategies --verify-diagnostics {split}")


@pytest.mark.parametrize(
    "comments",
    [
        {"beside": "// expected-error {{makes 3 pieces}}"},
        {"above": "// expected-error@+1 {{makes 3 pieces}}"},
        {"below": "// expected-error @-1 {{}}"},
        {"above": "// expected-error @below {{3 pieces}}\n// expected-error @below {{8 devices}}"},
        {"below": "// expected-error @above {{3 pieces}}\n// expected-error @above {{8 devices}}"},
        {"above": r"// expected-error-re @below {{makes {{\d{1}}} pieces, {{and|or}} there}}"},
    ],
)
def test_an_expected_error_passes(comments):
    assert check(**comments) == (0, "", "")


def test_an_error_in_reading_can_be_expected():
    assert check(beside="// expected-error {{strategy}}", pin="fast") == (0, "", "")


@pytest.mark.parametrize(
    "comments",
    [
        {"above": "// expected-error {{makes 3 pieces}}"},
        {"above": "// expected-error @+2 {{makes 3 pieces}}"},
        {"above": "// expected-error @below {{makes . pieces}}"},
        {"above": "// expected-error-re @below {{makes . pieces}}"},
        {"above": "// expected-error @unknown {{makes 3 pieces}}"},
        {"above": "// expected-warning @below {{makes 3 pieces}}"},
    ],
)
def test_another_line_or_text_fails_on_both_counts(comments):
    done = check(**comments)
    unexpected, missing = done.err.splitlines()
    assert done.code == 1 and unexpected.startswith(
        "net.mlir:3:3: error: unexpected error: nn.relu"
    )
    assert missing.startswith("net.mlir:2: error: expected ") and "was not produced" in missing


def test_a_missing_error_fails():
    assert "was not produced" in check(beside="// expected-error {{3}}", pin="[[2, 1]]").error


def test_each_part_of_a_split_file_is_checked():
    expected = "// expected-error {{3 pieces}}"
    done = check(beside=expected, more=f"// -----\n{SMALL}")
    assert done.code == 0 and "nn.matmul" in done.out
    broken = SMALL.replace("nn.relu", "nn.reul")
    assert (
        "net.mlir:10:3: error: unexpected"
        in check(beside=expected, more=f"// -----\n{broken}").error
    )


def test_a_warning_can_be_expected():
    Path("net.mlir").write_text("""\
// expected-warning @below {{no split fits}}
func.func @main(%x: tensor<512xf32>) -> tensor<512xi32> {
  %order = nn.argsort %x dim 0 : (tensor<512xf32>) -> tensor<512xi32>
  func.return %order : tensor<512xi32>
}""")
    assert call("parcomp-opt net.mlir -p search-strategies --verify-diagnostics").code == 0
    assert call("parcomp-opt net.mlir --verify-diagnostics").code == 1


@pytest.mark.parametrize("comment", ["expected-error @next {{a}}", "expected-error-re {{a{{(}}}}"])
def test_a_malformed_comment_is_refused(comment):
    assert check(above=f"// {comment}").error.startswith("net.mlir:2: error: ")


def test_without_expectations_the_error_is_the_output():
    done = check(above="// No expected-error here.")
    assert done.code == 0 and done.out.startswith("net.mlir:3:3: error: nn.relu")
