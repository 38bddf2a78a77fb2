from setuptools import Extension, setup

# Optional: without a C compiler the channel uses its socket alone.
polling = Extension(
    "nnburst_shared.channel._polling",
    ["shared/nnburst_shared/channel/_polling.c"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[polling], options={"bdist_wheel": {"py_limited_api": "cp311"}})
