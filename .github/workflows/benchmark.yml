name: Benchmark

on:
  pull_request:
    paths: [rlkit/**, benchmarks/**]

permissions:
  contents: read

concurrency:
  group: benchmark-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Shared runners are noisy, so this reports the times and sets no limit on them.
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: ./.github/actions/install
        with:
          packages: -e .[benchmarks]
      - shell: bash
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          python benchmarks/compare.py --against "$BASE" --workloads short,few-shot,multi-turn | tee times.txt
          sed -n 's/.* now .*/- &/p' times.txt >>"$GITHUB_STEP_SUMMARY"
