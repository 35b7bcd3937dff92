"""A saturating dose-response, with its confidence sets beside its posterior."""

import numpy as np
import pandas as pd

import pplci

rng = np.random.default_rng(1)
dose = rng.choice([0.0, 1, 2, 5, 10, 20], size=240)
response = 1 + 6 * dose / (3 + dose) + rng.normal(0, 0.8, size=240)
data = pplci.Dataset(pd.DataFrame({"dose": dose, "response": response, "do": "dose"}), intervention="do")

saturating = pplci.Formula("base + top * dose / (half + dose)", half=pplci.Parameter(start=2, lower=0))
model = pplci.Model("dose -> response", mechanisms={"response": saturating})

# The truth is 6 * 5/8 - 6 * 1/4 = 2.25.
comparison = pplci.compare(data, "dose", "response", model, contrast=(1, 5))
print(comparison)
comparison.plot().figure.savefig("dose_response.png")
