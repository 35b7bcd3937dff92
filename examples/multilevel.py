"""Pupils in 40 schools, whose baseline scores and whose gains from tutoring both vary by school."""

import numpy as np
import pandas as pd

import pplci

rng = np.random.default_rng(0)
school, tutored = np.repeat(np.arange(40), 20), rng.integers(0, 2, 800)
baseline, gain = rng.normal(50, 5, 40), rng.normal(3, 2, 40)
score = baseline[school] + gain[school] * tutored + rng.normal(0, 5, 800)
data = pd.DataFrame({"school": school, "tutored": tutored, "score": score})

model = pplci.Model("score ~ tutored + (1 + tutored | school)", noise={"tutored": "binary"})
print(pplci.fit(data, model))
print(pplci.effect(data, "tutored", "score", model, method="lrt"))  # The mean gain is 3.
