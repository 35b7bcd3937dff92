"""Admissions by department: women apply more often to the selective ones, and no department treats them differently."""

import numpy as np
import pandas as pd

import pplci

rng = np.random.default_rng(0)
woman = rng.integers(0, 2, 2000)
department = np.where(rng.random(2000) < 0.2 + 0.4 * woman, "law", rng.choice(["arts", "physics"], 2000))
admitted = rng.random(2000) < pd.Series(department).map({"law": 0.2, "arts": 0.5, "physics": 0.7})
data = pd.DataFrame({"woman": woman, "department": department, "admitted": admitted})

model = pplci.Model(
    "department ~ woman; admitted ~ woman + department",
    noise={"woman": "binary", "department": "categorical", "admitted": "binary"},
)
print(pplci.effect(data, "woman", "admitted", model, method="lrt"))  # The truth is -0.16, all through the department.
print(pplci.effect(data, "woman", "department=law", model, method="lrt").text)
print(pplci.effect(data, "department", "admitted", model, contrast=("law", "physics")).text)
