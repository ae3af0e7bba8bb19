name: Scheduled

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with:
          packages: -e .[test,frameworks,tensorboard,wandb,trackio,mlflow]
          sandbox: true
      - run: pytest -m slow
      - run: .ci/envs "$RUNNER_TEMP/envs"

  vllm:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/vllm "$RUNNER_TEMP/vllm"
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  # rlkit calls private operators of torch and relies on the layout of transformers' modules. This gives early notice.
  development-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with:
          packages: -e .[test]
          sandbox: true
      - run: uv pip install --upgrade --prerelease allow --index-url https://download.pytorch.org/whl/nightly/cpu torch
      - run: uv pip install git+https://github.com/huggingface/transformers git+https://github.com/huggingface/peft
      # They compile against the torch that is installed.
      - run: |
          uv pip install setuptools setuptools-scm wheel cmake ninja "pybind11[global]"
          uv pip install --no-deps --no-build-isolation \
            git+https://github.com/pytorch/tensordict git+https://github.com/pytorch/rl
      - run: pytest
