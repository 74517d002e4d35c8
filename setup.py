"""The parts of the build that pyproject.toml could only list by hand."""

from glob import glob

from setuptools import Extension, find_packages, setup

# A plain C library, loaded through cffi. Without a compiler, rlx installs without it.
kernels = Extension(
    "rlx.algorithms.cpu.networks._kernels",
    sources=sorted(glob("rlx/algorithms/**/*.c", recursive=True)),
    depends=sorted(glob("rlx/algorithms/**/*.h", recursive=True)),
    libraries=["m", "pthread"],
    extra_compile_args=[
        "-O3",
        "-std=gnu11",
        "-fvisibility=hidden",
        # Without these two, a loop with a square root or a comparison is not vectorised.
        "-fno-math-errno",
        "-fno-trapping-math",
    ],
    optional=True,
)

setup(
    # conf/ ships as rlx.conf, which the search for packages cannot express.
    packages=[*find_packages(include=["rlx", "rlx.*"]), "rlx.conf"],
    package_dir={"rlx": "rlx", "rlx.conf": "conf"},
    ext_modules=[kernels],
)
