from pathlib import Path

from setuptools import find_packages, setup

RECIPES = Path("sota-implementations")
# The recipes ship inside the package, so that `rlkit grpo` runs the very same files from anywhere.
recipes = {
    f"rlkit.recipes.{folder.name}": folder.as_posix()
    for folder in RECIPES.iterdir()
    if (folder / "config.yaml").exists()
}

# .ci/lowest installs and tests the lower bounds, which it finds here as "name>=version".
EXTRAS = {
    "8bit": ["bitsandbytes>=0.50"],
    "data": ["datasets>=4.7", "openpyxl>=3.1.5", "pyarrow>=21"],
    "gymnasium": ["gymnasium>=1"],
    "judge": ["openai>=2"],
    "lora": ["peft>=0.20"],
    "mcp": ["mcp>=2.1,<3"],
    "mlflow": ["mlflow>=3.10"],
    "qlora": ["bitsandbytes>=0.50", "peft>=0.20"],
    "ray": ["ray>=2.61,<2.62"],  # collectors/ray/cluster.py relies on two of its private names
    "reasoning-gym": ["reasoning-gym>=0.1.25"],
    "report": ["plotly>=6"],
    "tensorboard": ["tensorboard>=2.20"],
    "textarena": ["textarena>=0.7.4"],
    "trackio": ["trackio>=0.39"],
    "vision": ["torchvision"],  # for the processors of most families; it pins torch
    "vllm": ["vllm>=0.32,<0.37"],
    "wandb": ["wandb>=0.25"],
}
TESTED = ("data", "gymnasium", "judge", "lora", "mcp", "qlora", "ray", "reasoning-gym", "report", "textarena")
EXTRAS["benchmarks"] = ["trl>=1.21,<1.22", "matplotlib", *EXTRAS["lora"], *EXTRAS["data"]]
EXTRAS["test"] = [
    "pytest",
    "anthropic",
    "hypothesis",
    "jupytext",
    "nbformat",
    *EXTRAS["benchmarks"],
    *(item for name in TESTED for item in EXTRAS[name]),
]
EXTRAS["frameworks"] = ["openai-agents", "smolagents"]  # For tests. Their pins are above some of the bounds.
EXTRAS["docs"] = ["zensical", "mkdocstrings-python"]
EXTRAS["lint"] = ["ruff", "mypy", "import-linter", "types-cachetools", "types-PyYAML", "types-tqdm", "types-psutil"]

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
    package_data={"": ["*.yaml", "*.md", "*.pyi", "py.typed"], "rlkit.report": ["assets/*"]},
    entry_points={"console_scripts": ["rlkit = rlkit.cli.main:main"]},
    install_requires=[
        "cachetools>=5.3",
        "aiohttp>=3.10",
        "cloudpickle>=3",
        "docstring-parser>=0.17",
        "filelock>=3.15.1",
        "huggingface-hub",  # transformers bounds it
        "jinja2>=3.1.2",
        "jsonargparse>=5",
        "lazy-loader>=0.4",
        "math-verify>=0.9,<0.10",  # the grader replaces one of its functions
        "numpy>=2",
        "pillow>=11",
        "psutil>=6",
        "pydantic>=2.12",
        "pyyaml>=6.0.2",
        "safetensors>=0.8",
        "tensordict>=0.15.7",
        "torch>=2.11",
        "torchrl>=0.15",
        "tqdm>=4.66.3",
        "transformers>=5.17,<6",
        "xxhash>=3.5",
    ],
    extras_require=EXTRAS,
)
