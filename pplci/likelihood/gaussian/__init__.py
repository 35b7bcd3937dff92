"""The linear Gaussian likelihood in closed form, from each regime's sufficient statistics."""
