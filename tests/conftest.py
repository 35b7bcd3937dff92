import os

from hypothesis import HealthCheck, settings

os.environ["MPLBACKEND"] = "Agg"
# Each core has a worker of its own already.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
