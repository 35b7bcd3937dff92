"""A CRISPR screen of 20,729 cells: knock-outs in the interferon pathway, most of whose targets are not measured.

Usage: python crispr_screen.py FILE [REPORT.html]

FILE has a row for each cell of Papalexi et al. (2021), Nature Genetics 53, with log-normalised genes and the target in
a column `ko`. The counts are among the example data of the R package sceptre (github.com/Katsevich-Lab/sceptre).
"""

import sys

import pplci

screen = pplci.read(sys.argv[1], intervention="ko", targets={"non-targeting": []}, unmeasured_targets=True)
results = pplci.effects(screen)

for cause, outcome in [("JAK2", "STAT1"), ("STAT1", "PSMB9"), ("NFKBIA", "STAT1"), ("IFNGR1", "STAT1")]:
    result = results[cause, outcome]
    measure = "effect" if cause in screen.variables else "shift"
    print(f"{cause} on {outcome}: {measure} {result.text}, p = {result.pvalue:.2g}")

found = results.discoveries(fdr=0.05)
print(f"\n{len(found)} of {len(results)} pairs are discoveries. By target:")
print(results.target_shifts().sort_values("discoveries", ascending=False).head(8).round(2).to_string(index=False))

if len(sys.argv) > 2:
    results.report(sys.argv[2])
