"""Log-likelihoods as `Objective`s, the profile inverter, and the Gaussian closed forms."""
