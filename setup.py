from glob import glob

from setuptools import Extension, setup

CHANNEL = "shared/nnburst_shared/channel"
NATIVE = "server/nnburst_server/native"
SOURCES = {
    "nnburst_shared.channel._polling": f"{CHANNEL}/*.c",
    "nnburst._calls._copying": "client/nnburst/_calls/*.c",
    "nnburst_server.native._library": f"{NATIVE}/*.c",
}

# They are optional: without a C compiler everything works, more slowly.
extensions = [
    Extension(
        name,
        sorted(glob(pattern)),
        include_dirs=[CHANNEL],
        depends=sorted(glob(f"{CHANNEL}/*.h") + glob(f"{NATIVE}/*.h")),
        extra_compile_args=["-std=gnu11", "-fvisibility=hidden"],
        py_limited_api=True,
        optional=True,
    )
    for name, pattern in SOURCES.items()
]
setup(ext_modules=extensions, options={"bdist_wheel": {"py_limited_api": "cp311"}})
