# Save as .github/workflows/agent-tests.yml. GitHub's Linux runners come with a Docker engine.
name: Agent tests
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install gVisor
        run: |
          sudo apt-get update
          sudo apt-get install -y runsc
          sudo runsc install -- --network=none
          sudo systemctl reload docker
      - run: pip install pytest "git+https://git.example.com/you/sandbox-orchestrator"
      - run: orchestrator image build
      - run: pytest --sandbox-runtime runc --sandbox-runtime runsc
