name: Benchmarks

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

# Two runs on one machine would slow each other down.
concurrency: benchmarks

jobs:
  benchmark:
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda, rocm]
        include:
          - target: cpu
            runner: ubuntu-latest
            package: .
            arguments: dense moe window hardware=cpu
          - target: cuda
            runner: [self-hosted, cuda]
            package: .[cuda]
            arguments: gpu_dense gpu_moe gpu_window hardware=gpu --matrix quantization=none,fp8
          - target: rocm
            runner: [self-hosted, rocm]
            package: .[rocm]
            arguments: gpu_dense gpu_moe gpu_window hardware=gpu --matrix quantization=none,nanoo_fp8
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: |
          python -m venv .venv
          .venv/bin/pip install -e '${{ matrix.package }}'
      - name: Run and judge
        run: >-
          .venv/bin/python -m maxtrain.benchmark ${{ matrix.arguments }}
          --timeout 480 run_name=benchmark | tee -a "$GITHUB_STEP_SUMMARY"
        # Naming the shell turns on pipefail, so that `tee` does not hide a regression.
        shell: bash
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: benchmark-${{ matrix.target }}
          path: maxtrain_runs/benchmark
