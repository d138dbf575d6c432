"""Which skips `.ci/run` allows: those for absent public data, and only outside CI."""

import pytest

from tests import public_data

pytest_plugins = "pytester"

CONFTEST = """
from tests.conftest import pytest_runtest_makereport, pytest_runtest_setup, pytest_terminal_summary, real_data
"""
TESTS = """
import pytest

@pytest.fixture(scope="module")
def lego(real_data):
    return real_data / "lego"

def test_lego(lego):
    assert lego.is_dir()

def test_lego_again(lego):
    assert lego.is_dir()

def test_fox(real_data):
    assert (real_data / "fox").is_dir()
"""


@pytest.fixture
def provide(tmp_path, monkeypatch):
    """Makes these folders the whole of the public data."""
    monkeypatch.setattr(public_data, "ROOT", tmp_path / "public")
    monkeypatch.setenv("NERFKIT_ALL_TESTS", "1")
    monkeypatch.delenv("CI", raising=False)

    def make(*names):
        for name in names:
            (public_data.ROOT / name).mkdir(parents=True)

    return make


@pytest.fixture
def run_tests(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeconftest(CONFTEST)
    return lambda source: pytester.runpytest_inprocess(pytester.makepyfile(source))


@pytest.mark.parametrize(("present", "skipped"), [((), 3), (("fox",), 2), (("fox", "lego"), 0)])
def test_only_the_tests_whose_data_is_absent_are_skipped_and_counted(provide, run_tests, present, skipped):
    provide(*present)
    result = run_tests(TESTS)
    result.assert_outcomes(passed=3 - skipped, skipped=skipped)
    if skipped:
        result.stdout.fnmatch_lines(
            [f"*lack of public data: {skipped} *", "*lacks*lego*", "*development.md*"]
        )
    else:
        result.stdout.no_fnmatch_line("*lack of public data*")


def test_absent_data_fails_a_test_in_ci(provide, run_tests, monkeypatch):
    monkeypatch.setenv("CI", "true")
    run_tests(TESTS).assert_outcomes(failed=1, errors=2)


@pytest.mark.parametrize(
    "source",
    [
        "def test(real_data): pytest.skip('another reason')",
        "def test(real_data): real_data / 'a folder that is not listed'",
    ],
)
def test_any_other_skip_fails(provide, run_tests, source):
    run_tests(f"import pytest\n{source}").assert_outcomes(failed=1)


def test_the_first_check_names_what_is_absent_and_stops_only_ci(provide, monkeypatch, capsys):
    provide(*set(public_data.FOLDERS) - {"fern"})
    public_data.main()
    assert "lacks fern." in capsys.readouterr().out
    monkeypatch.setenv("CI", "true")
    with pytest.raises(SystemExit, match=r"lacks fern\."):
        public_data.main()
    provide("fern")
    public_data.main()
    assert not capsys.readouterr().out
