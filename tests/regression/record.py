"""Record the results of the regression cases in expected.json. Run from the repository root:

    python -m tests.regression.record 'default/graph' 'screen/*'   # record the matching cases
    python -m tests.regression.record '*'                          # record all cases
    python -m tests.regression.record --diff-text ['check/*']      # show changed prose; write nothing

Re-record a case only if its result is meant to change. To record from another version, run this in its checkout.
"""

import argparse
import difflib
import fnmatch
import json
import time

import pplci
from tests.regression.cases import CASES
from tests.regression.comparison import EXPECTED_PATH, is_prose, iterate_leaves, load_expected, run_case


def record_cases(names):
    """Replace the recorded results of `names`, and remove those of cases that no longer exist."""
    expected = load_expected()
    print(f"Recording from {pplci.__file__}")
    for name in names:
        start_time = time.process_time()
        expected[name] = run_case(CASES[name])
        print(f"{time.process_time() - start_time:6.2f} s  {name}")
    write_expected(expected)


def write_expected(expected):
    """Write one case per line, so that a diff shows which cases changed."""
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    lines = [f"{encoder.encode(name)}:{encoder.encode(expected[name])}" for name in CASES if name in expected]
    EXPECTED_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def print_text_differences(names):
    """Print a unified diff of each prose string that differs from the recorded one."""
    expected = load_expected()
    for name in names:
        for path, key, actual_leaf, expected_leaf in iterate_leaves(run_case(CASES[name]), expected[name], name):
            if is_prose(key, expected_leaf):
                lines = expected_leaf.splitlines(), str(actual_leaf).splitlines()
                for line in difflib.unified_diff(*lines, f"expected {path}", f"actual {path}", n=0, lineterm=""):
                    print(line)


def main():
    """Run the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="case names or glob patterns")
    parser.add_argument("--diff-text", action="store_true", help="show changed prose, and write nothing")
    options = parser.parse_args()
    if not options.patterns and not options.diff_text:
        parser.error("give the names of the cases to record, or '*' for all")
    patterns = options.patterns or ["*"]
    for pattern in patterns:
        if not fnmatch.filter(CASES, pattern):
            parser.error(f"no case matches {pattern!r}")
    names = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    (print_text_differences if options.diff_text else record_cases)(names)


if __name__ == "__main__":
    main()
