"""Text that could be misread gives the right rows and labels, or an error that names the cause."""

import gzip
import os

import pytest

import pplci
from pplci.io.tables import store
from tests.support.systems import list_variable_names, simulate_random_frame, simulate_triangle

FRAME = simulate_triangle(count=20).round(4)
VALUES = FRAME[list_variable_names(3)] + 10
TEXT = FRAME.to_csv(index=False)


def read_rows(tmp_path, content, **options):
    path = tmp_path / "rows.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return pplci.read(path, **options).to_frame()


@pytest.mark.parametrize("name", [f"IL-1{letter}" for letter in "αβγδεκλμσωΔΩ"] + ["é", "±", "体重", "вес", "°C"])
def test_utf8_is_read_as_utf8(tmp_path, name):
    assert read_rows(tmp_path, VALUES.rename(columns={"X1": name}).to_csv(index=False)).columns[0] == name


@pytest.mark.parametrize("padding", range(3))
def test_a_large_file_is_utf8_wherever_its_characters_fall(tmp_path, padding):
    frame = simulate_random_frame(0, 2, {(): 7000}).assign(do="体" * 50).rename(columns={"X1": "x" + "x" * padding})
    assert len(read_rows(tmp_path, frame.to_csv(index=False), intervention="do", targets={"体" * 50: []})) == 7000


def test_utf8_that_starts_late(tmp_path):
    frame = simulate_random_frame(0, 2, {(): 30_000, (0,): 10}).replace("X1", "TNFα")
    assert (
        read_rows(tmp_path, frame.to_csv(index=False), intervention="do", targets={"TNFα": "X1"})["do"].iloc[-1] == "X1"
    )


@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_dots_that_may_group_thousands(tmp_path, delimiter):
    text = "a b\n4.160 828\n2.711 1.063\n5.002 943\n3.791 1.200\n".replace(" ", delimiter)
    with pytest.raises(pplci.DataError, match=r"'1.063' beside '828'.*decimal=','"):
        read_rows(tmp_path, text)
    assert read_rows(tmp_path, text, decimal=",")["b"].tolist() == [828, 1063, 943, 1200]
    assert read_rows(tmp_path, text.replace("828", "2").replace("943", "0"))["b"].tolist() == [2, 1.063, 0, 1.2]


@pytest.mark.parametrize(
    "content", [TEXT[:-3], TEXT[:-4], TEXT[:-6], TEXT[:-4] + "\n", gzip.compress(TEXT[:-3].encode())], ids=range(5)
)
def test_a_last_row_that_lost_its_label(tmp_path, content):
    with pytest.raises(pplci.DataError, match="cut short"):
        read_rows(tmp_path, content, intervention="do")


@pytest.mark.parametrize(
    "text", [TEXT[:-1], FRAME[::-1].to_csv(index=False)[:-1], TEXT.replace(",\n", "\n")], ids=range(3)
)
def test_a_complete_file_is_not_reported_as_truncated(tmp_path, text):
    assert read_rows(tmp_path, text, intervention="do")["do"].value_counts()[""] == 40


@pytest.mark.parametrize(
    ("labels", "targets"),
    [
        (["0", "1.1", "1.10", "1.2"], {"0": [], "1.1": "X1", "1.10": "X2", "1.2": "X3"}),
        (["00", "01", "1", "001"], {"00": [], "01": "X1", "1": "X2", "001": "X3"}),
        (["0.0", "1.0", "02", "3"], {0: [], 1: "X1", 2: "X2", 3: "X3"}),
        (["0.0", "1.0", "2.0", "3.0"], None),
        (["0", "1e3", "1000", "1E4"], {"0": [], "1e3": "X1", "1000": "X2", "1E4": "X3"}),
    ],
)
def test_labels_are_text(tmp_path, labels, targets):
    text = FRAME.assign(do=FRAME["do"].map(dict(zip(["", *list_variable_names(3)], labels, strict=True)))).to_csv(
        index=False
    )
    assert read_rows(tmp_path, text, intervention="do", targets=targets)["do"].tolist() == FRAME["do"].tolist()


def test_a_label_does_not_match_the_same_number_in_other_digits(tmp_path):
    text = FRAME.replace({"do": {"X1": "1.1", "X2": "1.10", "X3": "1.1"}}).to_csv(index=False)
    with pytest.raises(pplci.DataError, match=r"The label '1\.10'"):
        read_rows(tmp_path, text, intervention="do", targets={"1.1": "X1"})


def test_a_streamed_file_may_be_touched_but_not_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(store, "MAX_SPOOL_BYTES", 0)
    path = tmp_path / "rows.csv"
    path.write_text(TEXT)
    before = path.stat()
    data = pplci.read(path, intervention="do")
    path.write_text(TEXT)
    assert sum(len(block.codes) for block in data.blocks()) == 100
    path.write_text(TEXT.replace("X3\n", "X2\n", 1).replace("X2\n", "X3\n", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(pplci.DataError, match="changed"):
        list(data.blocks())


@pytest.mark.parametrize("build", [pplci.Dataset, pplci.read])
def test_a_misspelled_option_suggests_the_right_one(build):
    with pytest.raises(TypeError, match=f"{build.__name__} has no option 'target'. Did you mean 'targets'") as caught:
        build("rows.csv", target={})
    assert isinstance(caught.value, pplci.PplciError)
