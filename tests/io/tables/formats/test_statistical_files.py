"""R, Stata and SPSS files give the values that were stored, or a clear error."""

import struct

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import pplci
from tests.support.paths import TESTS

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")
FIXTURES = TESTS / "faults" / "tables"
VALUES = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)).round(3), columns=["x", "y", "z"])
ARMS = [""] * 30 + ["x"] * 20 + ["y"] * 10
REGIMES = {"observational": 30, "do(x)": 20, "do(y)": 10}
RDS_HEADER = b"X\n" + struct.pack(">iii", 2, 0x40300, 0x20300)


def assert_column_equal(data, name, expected):
    np.testing.assert_allclose(data.to_frame()[name].to_numpy(float), expected, rtol=1e-12)


def serialize_r(value, **attributes):
    """R's XDR serialization of an array, a string or a list of serialized members, with serialized attributes."""
    if isinstance(value, list):
        r_type, items = 19, value
    elif (array := np.atleast_1d(value)).dtype.kind == "U":
        r_type, items = 16, [struct.pack(">ii", 0x40009, len(text)) + text.encode() for text in array]
    else:
        r_type, dtype = (14, ">f8") if array.dtype.kind == "f" else (13, ">i4")
        items = [array[index : index + 1].astype(dtype).tobytes() for index in range(len(array))]
    flags = r_type | (0x200 if attributes else 0) | (0x100 if "class" in attributes else 0)
    content = struct.pack(">ii", flags, len(items)) + b"".join(items)
    for name, attribute in attributes.items():
        content += struct.pack(">iiii", 0x402, 1, 0x40009, len(name)) + name.encode()
        content += attribute if isinstance(attribute, bytes) else serialize_r(attribute)
    return content + (struct.pack(">i", 254) if attributes else b"")


def serialize_r_frame(columns):
    attributes = {"names": tuple(columns), "class": "data.frame", "row.names": (-(2**31), -60)}
    return serialize_r(list(columns.values()), **attributes)


def write_rds(directory, **columns):
    content = serialize_r_frame({name: serialize_r(VALUES[name]) for name in VALUES} | columns)
    (directory / "rows.rds").write_bytes(RDS_HEADER + content)
    return directory / "rows.rds"


def test_duplicate_names_in_r():
    with pytest.raises(pplci.DataError, match="more than one column called 'z'"):
        pplci.read(FIXTURES / "dupnames.rds").to_frame()


def test_an_integer64_covariate_is_adjusted_for():
    data = pplci.read(FIXTURES / "income_int64.rds", covariates="income")
    result = pplci.effect(data, "x", "y", model="x -> y", method="two-stage")
    frame = data.to_frame()
    terms = np.column_stack([frame.x, frame.income / frame.income.std(), np.ones(len(frame))])
    assert result.estimate == pytest.approx(np.linalg.lstsq(terms, frame.y)[0][0])
    assert result.hull == pytest.approx((-0.185, 0.132), abs=5e-4)


def test_integer64_keeps_negative_values_and_na(tmp_path):
    integers = np.random.default_rng(1).integers(-(10**12), 10**12, 60)
    integers[7] = np.iinfo(np.int64).min
    path = write_rds(tmp_path, w=serialize_r(integers.view(float), **{"class": "integer64"}))
    assert_column_equal(pplci.read(path, missing="drop"), "w", np.delete(integers, 7))


def test_r_classes_whose_storage_is_not_their_value(tmp_path):
    counts = np.resize([3, 1, 4, 12, 5], 60)
    slots = dict.fromkeys(["year", "month", "day", "hour"], np.zeros(60)) | {"minute": counts * 1.0, "class": "Period"}
    path = write_rds(tmp_path, w=serialize_r(np.full(60, 0.5), **slots))
    assert_column_equal(pplci.read(path), "w", 60 * counts + 0.5)
    fields = {"sec": 0 * counts, "min": 0 * counts, "hour": 0 * counts, "mday": counts, "mon": 0 * counts + 1}
    fields["year"] = np.full(60, 124)
    calendar = serialize_r(list(map(serialize_r, fields.values())), names=tuple(fields), **{"class": "POSIXlt"})
    dates = (np.datetime64("2024-01-31") + counts.astype("timedelta64[D]")).astype("datetime64[ns]")
    for column in (calendar, serialize_r(dates.view(float), **{"class": "nanotime"})):
        assert (pplci.read(write_rds(tmp_path, day=column), time="day").to_frame()["day"] == dates).all()


def test_an_unsupported_r_column_is_an_error_only_if_used(tmp_path):
    path = write_rds(tmp_path, flag=serialize_r((5, 9), **{"class": ("booltype", "bit")}))
    assert pplci.read(path, exclude="flag").variables == ("x", "y", "z")
    with pytest.raises(pplci.DataError, match=r"'flag' holds .*R booltype"):
        pplci.read(path).to_frame()


def test_an_r_type_that_the_parser_lacks(tmp_path):
    with pytest.raises(pplci.DataError, match=r"RAW.*saveRDS"):
        pplci.read(write_rds(tmp_path, blob=struct.pack(">ii", 24, 60) + bytes(60)))


def test_r_matrix_and_data_frame_columns(tmp_path):
    matrix = np.random.default_rng(2).normal(size=(60, 4))
    names = serialize_r([struct.pack(">i", 254), serialize_r(("a", "b"))])
    path = write_rds(
        tmp_path,
        scaled=serialize_r(matrix[:, 0], dim=(60, 1)),
        pc=serialize_r(matrix[:, 1:3].ravel("F"), dim=(60, 2), dimnames=names),
        nested=serialize_r_frame({"w": serialize_r(matrix[:, 3])}),
    )
    assert_column_equal(pplci.read(path), ["scaled", "pc.a", "pc.b", "nested.w"], matrix)


def test_an_r_list_column_of_targets(tmp_path):
    targets = serialize_r([serialize_r(arm) if arm else struct.pack(">i", 254) for arm in ARMS])
    assert pplci.read(write_rds(tmp_path, do=targets), intervention="do").rows_by_regime == REGIMES


@pytest.mark.parametrize("name", ["scaled.rds", "with_function.RData"])
def test_scaled_columns_and_functions_do_not_stop_reading(name):
    frame = pplci.read(FIXTURES / name).to_frame()
    assert len(frame) == 200 and {"x", "y"} <= set(frame)


def test_an_r_matrix_with_column_names(tmp_path):
    names = serialize_r([struct.pack(">i", 254), serialize_r(("x", "y", "z"))])
    matrix = serialize_r(VALUES.to_numpy().ravel("F"), dim=(60, 3), dimnames=names)
    (tmp_path / "rows.rds").write_bytes(RDS_HEADER + matrix)
    assert_column_equal(pplci.read(tmp_path / "rows.rds"), ["x", "y", "z"], VALUES)


ARM_LABELS = {0: "control", 1: "x", 2: "y"}
ARM_CODES = np.array([0.0] * 30 + [1.0] * 20 + [2.0] * 10)


def write_declared_missing(directory, suffix, codes, labels):
    """The code 99 in the column `do` is a user-defined missing value."""
    path, frame = directory / f"rows.{suffix}", VALUES.assign(do=codes)
    value_labels = {"do": labels} if labels else None
    if suffix == "sav":
        pyreadstat.write_sav(frame, path, variable_value_labels=value_labels, missing_ranges={"do": [99]})
    elif suffix == "dta":
        frame["do"] = frame["do"].astype(object).mask(frame["do"] == 99, "a")
        pyreadstat.write_dta(frame, path, variable_value_labels=value_labels, missing_user_values={"do": ["a"]})
    else:
        attributes = {"class": ("haven_labelled_spss", "haven_labelled"), "na_values": 99.0}
        if labels:
            attributes["labels"] = serialize_r(np.array(list(labels), float), names=tuple(labels.values()))
        write_rds(directory, do=serialize_r(codes, **attributes))
    return path


def test_a_labelled_arm_that_is_declared_missing():
    with pytest.raises(pplci.DataError, match="Some intervention cells are empty"):
        pplci.read(FIXTURES / "arm_missing.sav", intervention="do")


@pytest.mark.parametrize("suffix", ["sav", "dta", "rds"])
@pytest.mark.parametrize("labels", [ARM_LABELS, None])
@pytest.mark.parametrize(("control_code", "lost_code"), [(0, 99), (np.nan, 99), (0, np.nan)])
def test_a_missing_arm_is_never_a_control(tmp_path, suffix, labels, control_code, lost_code):
    codes = np.where(ARM_CODES == 0, control_code, ARM_CODES)
    assert (
        pplci.read(write_declared_missing(tmp_path, suffix, codes, labels), intervention="do").rows_by_regime == REGIMES
    )
    codes[30:35] = lost_code
    with pytest.raises(pplci.DataError, match="Some intervention cells are empty"):
        pplci.read(write_declared_missing(tmp_path, suffix, codes, labels), intervention="do")


@pytest.mark.parametrize(("control_code", "targets"), [(0, {"": "unknown"}), (np.nan, {"#MISSING": "unknown", "": []})])
def test_the_advice_on_a_missing_arm_keeps_its_rows_apart(tmp_path, control_code, targets):
    codes = np.where(ARM_CODES == 0, control_code, ARM_CODES)
    codes[30:35] = 99
    path = write_declared_missing(tmp_path, "sav", codes, ARM_LABELS)
    counts = pplci.read(path, intervention="do", targets=targets, unmeasured_targets=True, soft=False).rows_by_regime
    assert (counts["observational"], counts["do(x)"]) == (30, 15)


def test_a_text_arm_that_is_declared_missing(tmp_path):
    frame = VALUES.assign(do=[*ARMS[:-5], *["lost"] * 5])
    pyreadstat.write_sav(frame, tmp_path / "rows.sav", missing_ranges={"do": ["lost"]})
    with pytest.raises(pplci.DataError, match="declares missing"):
        pplci.read(tmp_path / "rows.sav", intervention="do")


@pytest.mark.parametrize("suffix", ["sav", "dta", "rds"])
@pytest.mark.parametrize("role", ["cluster", "covariates", "time", "categorical"])
def test_a_declared_missing_value_is_missing_in_other_roles(tmp_path, suffix, role):
    path = write_declared_missing(tmp_path, suffix, np.resize([0.0, 1, 2, 99], 60), {0: "a", 1: "b", 2: "c"})
    assert len(pplci.read(path, missing="drop", **{role: "do"}).to_frame()) == 45


def test_a_label_that_mentions_missing_is_a_value():
    assert len(pplci.read(FIXTURES / "teeth.sav").to_frame()) == 60


@pytest.mark.parametrize(
    ("code", "label", "is_missing"),
    [
        (0, "No missing teeth", False),
        (0, "Never refused", False),
        (0, "Na free", False),
        (9, "9 or more missing teeth", False),
        (3, "Refused treatment", False),
        (6, "Missing molars", False),
        (9, "9. Refused (by proxy)", True),
        (9, "Don’t know/Not sure", True),
        (0, "NOT APPLICABLE", True),
        (98, "Age unknown", True),
    ],
)
def test_which_labels_mean_missing(tmp_path, code, label, is_missing):
    frame = VALUES.assign(w=np.resize([1.0, 2, 4, 5, code], 60))
    pyreadstat.write_sav(frame, tmp_path / "rows.sav", variable_value_labels={"w": {code: label}})
    assert len(pplci.read(tmp_path / "rows.sav", missing="drop").to_frame()) == (48 if is_missing else 60)


def test_refused_is_missing_in_a_category():
    path = FIXTURES / "refused.dta"
    answer_count = (pd.read_stata(path)["g"] != "Refused").sum()
    with pytest.raises(pplci.DataError, match=f"missing: {60 - answer_count} in 'g'"):
        pplci.read(path).to_frame()
    data = pplci.read(path, missing="drop")
    assert (data.labels, len(data.to_frame())) == ({"g": ("No", "Yes")}, answer_count)
    assert set(pplci.read(path, real_values={"g": "Refused"}).to_frame()["g"]) == {"No", "Yes", "Refused"}


def test_refused_is_a_value_if_it_is_one_of_two_labels(tmp_path):
    frame = VALUES.assign(offer=np.resize([0, 1], 60))
    frame.to_stata(tmp_path / "rows.dta", write_index=False, value_labels={"offer": {0: "Accepted", 1: "Refused"}})
    assert pplci.read(tmp_path / "rows.dta").labels == {"offer": ("Accepted", "Refused")}


def test_a_stata_year_is_a_number():
    assert set(pplci.read(FIXTURES / "ty.dta", intervention="do").to_frame()["year"]) == set(range(2000, 2010))


@pytest.mark.parametrize("time_format", ["%ty", "%th", "%tq", "%tm", "%tw", "%tg", "%td", "%tc", "%tC"])
def test_stata_time_formats(tmp_path, time_format):
    counts = np.resize([2000.0, 2003, 2001, 2007, np.nan], 60)
    pyreadstat.write_dta(VALUES.assign(t=counts), tmp_path / "rows.dta", variable_format={"t": time_format})
    expected = counts[~np.isnan(counts)]
    if unit := {"%td": "D", "%tc": "ms", "%tC": "ms"}.get(time_format):
        times = pplci.read(tmp_path / "rows.dta", time="t", missing="drop").to_frame()["t"]
        assert (times == np.datetime64("1960-01-01") + expected.astype(f"timedelta64[{unit}]")).all()
    else:
        assert_column_equal(pplci.read(tmp_path / "rows.dta", missing="drop"), "t", expected)


@pytest.mark.parametrize(("name", "version"), [("arm", 114), ("arm", 117), ("größe", 118), ("体重", 119)])
def test_stata_value_labels_in_each_file_version(tmp_path, name, version):
    frame = VALUES.assign(**{name: pd.Categorical(np.resize(["élevé", "bas"], 60))})
    frame.to_stata(tmp_path / "rows.dta.gz", version=version, write_index=False)
    assert pplci.read(tmp_path / "rows.dta.gz").labels == {name: ("bas", "élevé")}


RATINGS = np.where(np.arange(60) < 5, 8.0, np.resize([1, 2, 3, 4, 5], 60))


def test_r_single_precision_is_not_read_as_integers(tmp_path):
    expected = (VALUES.x**3).to_numpy(np.float32)
    path = write_rds(tmp_path, w=serialize_r(expected.view(np.int32), **{"class": "float32"}))
    assert_column_equal(pplci.read(path), "w", expected)


@pytest.mark.parametrize(
    "attributes",
    [
        {"labels": serialize_r(8.0, names="Refused")},
        {"value.labels": serialize_r("8", names="Refused")},
        {"na_values": 8.0},
    ],
    ids=["sjlabelled", "foreign", "na_values"],
)
def test_r_value_labels_need_no_class(tmp_path, attributes):
    path = write_rds(tmp_path, w=serialize_r(RATINGS, **attributes))
    assert_column_equal(pplci.read(path, missing="drop"), "w", RATINGS[5:])


@pytest.mark.parametrize(
    ("labels", "row_count"),
    [
        ({8: "Can't say"}, 55),
        ({8: "Item nonresponse"}, 55),
        ({1: "niedrig", 5: "hoch", 8: "Keine Angabe"}, 55),
        ({1: "none", 8: "worst"}, 60),
        ({1: "none", 5: "strong", 6: "severe", 7: "extreme", 8: "worst"}, 60),
    ],
)
def test_a_labelled_code_beyond_the_ends_of_a_scale_is_missing(tmp_path, labels, row_count):
    pyreadstat.write_sav(VALUES.assign(w=RATINGS), tmp_path / "rows.sav", variable_value_labels={"w": labels})
    assert len(pplci.read(tmp_path / "rows.sav", missing="drop")) == row_count


def test_a_few_value_labels_take_precedence_over_intervention_codes(tmp_path):
    path = write_declared_missing(tmp_path, "sav", ARM_CODES.clip(0, 1) + 1, {1: "control"})
    assert pplci.read(path, intervention="do").rows_by_regime["observational"] == 30
    path = write_declared_missing(tmp_path, "sav", ARM_CODES, {1: "y"})
    assert pplci.read(path, intervention="do", targets={2: "z"}).targets == ("y", "z")
    path = write_declared_missing(tmp_path, "sav", ARM_CODES, {1: "x"})
    assert pplci.read(path, intervention="do").rows_by_regime == REGIMES


def test_an_arm_labelled_not_available_beside_controls_is_no_control(tmp_path):
    path = write_declared_missing(tmp_path, "sav", np.append([9.0] * 5, ARM_CODES[5:]), ARM_LABELS | {9: "N/A"})
    with pytest.raises(pplci.DataError, match="Some intervention cells are empty"):
        pplci.read(path, intervention="do")
