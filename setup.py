from pathlib import Path

from setuptools import find_packages, setup

RECIPES = Path("sota-implementations")
# The recipes ship inside the package, so that `rlkit grpo` runs the very same files from anywhere.
recipes = {
    f"rlkit.recipes.{folder.name}": folder.as_posix()
    for folder in RECIPES.iterdir()
    if (folder / "config.yaml").exists()
}

setup(
    name="rlkit",
    version="0.1.0",
    description="Reinforcement learning on language models, in small parts that are right and fast.",
    long_description=Path("README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license_expression="MIT",
    python_requires=">=3.11",
    packages=[*find_packages(include=["rlkit", "rlkit.*"]), *recipes],
    package_dir=recipes,
    package_data={"": ["*.yaml", "*.md", "*.pyi", "py.typed"]},
    entry_points={"console_scripts": ["rlkit = rlkit.cli.main:main"]},
    install_requires=[],
)
