name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with:
          packages: -e .[lint]
      - run: ruff check
      - run: ruff format --check
      - run: mypy
      - run: lint-imports

  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with:
          packages: -e .[test]
          python: ${{ matrix.python }}
          sandbox: true
      - run: pytest
      - run: pytest -m slow test/test_gpu_branches.py test/training/test_memory_plan.py

  # The tensor parts alone: the maths grader needs POSIX, and the sandbox Linux.
  portable:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with:
          packages: -e .[lora] pytest hypothesis
      - run: rlkit grpo --help
      - run: pytest test/data test/models test/transforms test/objectives

  lower-bounds:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with:
          packages: pip
          sandbox: true
      - run: .ci/lowest "$RUNNER_TEMP/lowest"
        env:
          UV_TORCH_BACKEND: cpu

  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with:
          packages: build
      - run: python -m build --installer uv
      - run: uv pip install --torch-backend cpu "$(echo dist/*.whl)[report]"
      - name: Run every recipe, away from the checkout
        run: |
          cd "$RUNNER_TEMP"
          for config in "$GITHUB_WORKSPACE"/sota-implementations/*/config.yaml; do
            recipe=$(basename "$(dirname "$config")")
            rlkit "$recipe" --max_steps 1 --eval_prompts 4 --save_steps 0 --output_dir "$recipe"
            rlkit report "$recipe"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  docs:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
        with:
          packages: -e .[docs,test]
          sandbox: true
      - run: zensical build --strict -f .mkdocs.yml
      - run: pytest -m slow test/test_docs.py test/test_tutorials.py
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: site
