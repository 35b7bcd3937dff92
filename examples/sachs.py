"""Protein signalling, where the model does not hold and the reagents are not clean interventions.

Usage: python sachs.py FOLDER

FOLDER holds the first nine workbooks, as published with Sachs et al. (2005), Science 308.
"""

import sys

import pplci

TARGETS = {
    "*cd3cd28": [],
    "*icam2": [],
    "*aktinhib": ["pakts473"],
    "*g0076": ["PKC"],
    "*psitect": ["PIP2"],
    "*u0126": ["pmek"],
    "*ly": ["PIP3"],
    "*pma": ["PKC"],
    "*b2camp": ["PKA"],
}

for soft in (False, True):
    data = pplci.read(sys.argv[1], targets=TARGETS, log=True, soft=soft)
    for cause, outcome in (("praf", "pmek"), ("pmek", "praf"), ("pmek", "p44/42")):
        result = pplci.effect(data, cause, outcome)
        print(f"soft={soft}: {cause} on {outcome} is {result.text} ({result.route})")

print(pplci.check(pplci.read(sys.argv[1], targets=TARGETS, log=True)))
print("""
The model check fails, so each set rests on the experiments: its cause's own, or the ancestors that
all of them show. Those routes need each reagent to act through its target's measured level, and
most change a protein's activity instead. The Mek inhibitor raises measured Mek and Raf, and lowers
Erk (p44/42). So the sets say that Mek raises Raf, and miss or reverse its activation of Erk. They
leave Raf's known effect on Mek unsettled. Report the shifts that each reagent caused
(`result.shifts`), and not these sets.""")
