name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      hardware:
        description: The label of a self-hosted runner with that device
        type: choice
        options: [cuda, npu, hpu]

permissions:
  contents: read

jobs:
  lanes:
    if: github.event_name != 'workflow_dispatch'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        lane: [lint, core, cpu, cuda, npu, hpu, rocm, xpu, mps, oldest, packaging, sglang, sweep,
          torch-npu, triton, vllm, vllm-omni]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run ${{ matrix.lane }}

  hardware:
    if: github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, "${{ inputs.hardware }}"]
    steps:
      - uses: actions/checkout@v4
      - run: .ci/hardware ${{ inputs.hardware }}
