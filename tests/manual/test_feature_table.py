"""Every cell of the manual's table of features against jobs runs, or is refused, as the table says."""

import pytest

from tests.manual.feature_table import FEATURES, JOBS, Case, read_table, run_cell


@pytest.mark.filterwarnings("ignore::pplci.PplciWarning")
@pytest.mark.parametrize("name", FEATURES)
def test_each_cell_has_the_documented_outcome(name, tmp_path):
    case = Case.build(FEATURES[name], tmp_path)
    assert {job: run_cell(case, job) for job in JOBS} == read_table()[name]


def test_the_table_has_no_other_row():
    assert list(read_table()) == list(FEATURES)
