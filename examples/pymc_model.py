"""A confidence set beside the posterior, for a PyMC model with no causal graph: a drug's half-life."""

import numpy as np
import pymc as pm

import pplci

rng = np.random.default_rng(0)
patient, hours = np.repeat(np.arange(40), 4), np.tile([1, 2, 4, 8], 40)
concentration = rng.lognormal(2 + rng.normal(0, 0.3, 40)[patient] - 0.2 * hours, 0.3)

with pm.Model() as model:
    rate = pm.LogNormal("rate", np.log(0.15), 0.05)  # A confident prior, from another population.
    pm.Deterministic("half_life", np.log(2) / rate)
    level = pm.Normal("level", pm.Normal("mean_level", 0, 5), pm.HalfNormal("patient_sd"), shape=40)
    pm.LogNormal("concentration", level[patient] - rate * hours, pm.HalfNormal("noise"), observed=concentration)
    idata = pm.sample(chains=2, cores=1, random_seed=0, progressbar=False)

result = pplci.profile_likelihood(model, "half_life", idata=idata)
print(result)
result.plot_profile().figure.savefig("half_life.png")
