# Copy this to .github/workflows/perf.yml, and set the repository variable PINFER_TUNE to what pip
# should install: the URL of a wheel of pinfer-tune, or git+URL@TAG.
name: Performance

on: pull_request

permissions:
  contents: read

concurrency:
  group: perf-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      # HEAD is the pull request merged into its base, so its first parent is that base.
      BASE: HEAD^1
      PINFER_TUNE: ${{ vars.PINFER_TUNE }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # fetches the base revision too
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        # Add whatever else your benchmarks import, if your project does not depend on it.
        run: pip install "pinfer-tune[gate] @ ${PINFER_TUNE:?set this repository variable}"
      - name: Gate
        run: >
          pinfer-tune gate "git:$BASE" git:HEAD --threshold 5% --time 5m
          --junit gate.xml --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: gate.xml
