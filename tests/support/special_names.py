"""A dataset whose variable names are valid HTML, TeX and a spreadsheet formula."""

from tests.support.systems import build_dataset, simulate_triangle

MARKUP, TEX, FORMULA = "<img src=x onerror=alert(1)>", r"$\frac_ a$", "=1+2"
NAMES = {"X1": MARKUP, "X2": TEX, "X3": FORMULA}
DATA = build_dataset(simulate_triangle(count=15).rename(columns=NAMES).replace(NAMES))
