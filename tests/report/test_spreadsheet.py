"""A spreadsheet does not evaluate names as formulas."""

import pplci
from pplci.report.spreadsheet import format_csv
from tests.support.special_names import DATA, FORMULA


def test_csv_cells_are_escaped_and_round_trip(tmp_path):
    assert f"'{FORMULA}," in format_csv(pplci.effects(DATA).to_frame())
    (tmp_path / "rows.csv").write_text(format_csv(DATA.to_frame()))
    assert f",{FORMULA}" not in (tmp_path / "rows.csv").read_text()
    assert pplci.read(tmp_path / "rows.csv", intervention="do").rows_by_regime == DATA.rows_by_regime
