"""Survival times that end at the last visit for some patients."""

import numpy as np
import pandas as pd

import pplci

rng = np.random.default_rng(0)
age = rng.normal(60, 8, 1000)
treated = rng.random(1000) < 1 / (1 + np.exp((60 - age) / 8))
months, last_visit = np.exp(3 + 0.4 * treated - (age - 60) / 30) * rng.weibull(1.5, 1000), rng.uniform(10, 60, 1000)
data = pd.DataFrame(
    {"age": age, "treated": treated, "months": months.clip(max=last_visit), "died": months < last_visit}
)

model = pplci.Model(
    "treated ~ age; Surv(months, died) ~ treated + age", noise={"treated": "binary", "months": "weibull"}
)
print(pplci.effect(data, "treated", "min(months, 36)", model))  # Months alive within three years: it needs no family.
print(pplci.effect(data, "treated", "months", model, method="lrt").text)  # If Weibull, the whole mean: 9.2 is true.
