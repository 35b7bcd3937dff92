"""A noise family of your own. Skewed errors reveal the direction without any intervention."""

import numpy as np
import pandas as pd
import pymc as pm

import pplci

rng = np.random.default_rng(0)
rain = rng.gumbel(size=1000)
flow = 0.8 * rain + rng.gumbel(size=1000)
data = pplci.Dataset(pd.DataFrame({"rain": rain, "flow": flow}))

# A Parameter is estimated, and a plain number would be held fixed.
skewed = pplci.Noise(pm.SkewNormal, alpha=pplci.Parameter(start=2, lower=-30, upper=30))

for noise in ("normal", skewed):
    result = pplci.effect(data, "rain", "flow", pplci.Model(noise=noise), method="split")
    print(f"{noise}: {result.text}")
