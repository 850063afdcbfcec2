"""Joins the two source roots into one distribution. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

backends = find_packages("backends")

setup(
    packages=find_packages(include=["ultra_infer", "ultra_infer.*"]) + backends,
    package_dir={
        "ultra_infer": "ultra_infer",
        **{name: f"backends/{name}" for name in backends if "." not in name},
    },
)
