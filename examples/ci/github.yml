# Label an issue "agent", and get a verified pull request. Save as .github/workflows/agent.yml.
#
# Add two secrets: ANTHROPIC_API_KEY, and RECEIPT_KEY from `openssl genpkey -algorithm ed25519`.
# Under Settings, Actions, General, allow Actions to create pull requests. One that is opened with
# the job's own token starts no other workflow by itself: for that, put an app's token in GH_TOKEN.
name: Issue to pull request
on:
  issues:
    types: [labeled]
permissions:
  contents: write
  pull-requests: write
jobs:
  agent:
    if: github.event.label.name == 'agent'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      ORCHESTRATOR_RUNTIME: runsc
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: |
          sudo apt-get update
          sudo apt-get install -y runsc
          sudo runsc install -- --network=none
          sudo systemctl reload docker
          pip install "git+https://git.example.com/you/sandbox-orchestrator"
          orchestrator image build
      - name: Fix, verify and propose
        # Anyone can write an issue. As a variable its text stays text; in the script it would run.
        env:
          TITLE: ${{ github.event.issue.title }}
          BODY: ${{ github.event.issue.body }}
          NUMBER: ${{ github.event.issue.number }}
          GH_TOKEN: ${{ github.token }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          RECEIPT_KEY: ${{ secrets.RECEIPT_KEY }}
        run: |
          export ORCHESTRATOR_HOME="$RUNNER_TEMP/orchestrator"
          (umask 077; mkdir -p "$ORCHESTRATOR_HOME/keys"; echo "$RECEIPT_KEY" > "$ORCHESTRATOR_HOME/keys/audit.pem")
          git config --global user.name "Agent"
          git config --global user.email "agent@example.com"
          git config --global "credential.$GITHUB_SERVER_URL.helper" "!echo username=agent; echo password=\$GH_TOKEN; :"
          trap 'orchestrator report last --output report.html' EXIT

          # For your project's packages, add a --config that `orchestrator init --workspace` wrote.
          printf '%s\n\n%s\n' "$TITLE" "$BODY" | orchestrator run "Resolve this issue." --attach - \
            --workspace "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" --budget 10 --attempts 2 \
            --verify "python3 -m unittest" --protect "tests/**"
          orchestrator push last --branch "agent/$NUMBER-$GITHUB_RUN_ID" --pr --note "Closes #$NUMBER"
          orchestrator receipt last > receipt.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: run
          path: |
            report.html
            receipt.json
