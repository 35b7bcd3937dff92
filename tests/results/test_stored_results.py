"""What 0.1.0 wrote as JSON, by command. A program that read it must find the same keys, with the same meaning."""

import json

import pytest

from pplci.cli import main
from tests.support.paths import ROOT, TESTS

STORED = json.loads((TESTS / "stored" / "results-format-1.json").read_text("utf-8"))
CHANGED_KEYS = {"model_check", "two-stage", "assumptions"}
"""The changelog says how their values changed. They keep their keys and types."""


def assert_compatible(new, old, exact=True):
    if isinstance(old, dict):
        exact = exact and old.get("method") not in CHANGED_KEYS
        for key, value in old.items():
            assert_compatible(new[key], value, exact and key not in CHANGED_KEYS)
    elif isinstance(old, list) and exact:
        for pair in zip(new, old, strict=True):
            assert_compatible(*pair)
    elif exact:
        assert new == (pytest.approx(old, rel=1e-6) if isinstance(old, float) else old)
    else:
        assert type(new) is type(old)


@pytest.mark.parametrize("command", STORED, ids=lambda command: command.split()[0])
def test_each_command_writes_all_stored_keys(command, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main([*command.split(), "--json"]) == 0
    new = json.loads(capsys.readouterr().out)
    if "sets" in new:
        by_method = {result["method"]: result for result in new["sets"]}
        new["sets"] = [by_method[result["method"]] for result in STORED[command]["sets"]]
    assert_compatible(new, STORED[command])
