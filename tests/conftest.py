import os

from hypothesis import settings

# As NumPy is imported, its threads would spin for a tenth of a second, in each of many processes.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("quick")
