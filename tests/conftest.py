from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("quick")
