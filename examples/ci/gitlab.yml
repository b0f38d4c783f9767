# Run a pipeline with ISSUE set to an issue's number, and get a verified merge request.
# Add this job to .gitlab-ci.yml. Sandboxes mount nothing, so an engine in another container serves.
#
# Add three protected variables: ANTHROPIC_API_KEY; GITLAB_TOKEN, an access token with the scope api
# and the role Developer; and RECEIPT_KEY, a file from `openssl genpkey -algorithm ed25519`.
agent:
  rules:
    - if: $ISSUE =~ /^[0-9]+$/
  image: python:3.12
  services:
    - docker:28-dind
  variables:
    GIT_STRATEGY: none
    DOCKER_HOST: tcp://docker:2376
    DOCKER_TLS_CERTDIR: /certs
    DOCKER_TLS_VERIFY: "1"
    DOCKER_CERT_PATH: /certs/client
    ORCHESTRATOR_HOME: /tmp/orchestrator
  before_script:
    - pip install python-gitlab "git+https://git.example.com/you/sandbox-orchestrator"
    - orchestrator image build
    - GITLAB_PRIVATE_TOKEN="$GITLAB_TOKEN" gitlab --output json --fields title,description
      project-issue get --project-id "$CI_PROJECT_ID" --iid "$ISSUE" > issue.json
  script:
    - install -D -m 600 "$RECEIPT_KEY" "$ORCHESTRATOR_HOME/keys/audit.pem"
    - git config --global user.name "Agent"
    - git config --global user.email "agent@example.com"
    - git config --global "credential.$CI_SERVER_URL.helper" '!echo username=agent; echo password=$GITLAB_TOKEN; :'
    # For your project's packages, add a --config that `orchestrator init --workspace` wrote.
    - orchestrator run "Resolve this issue." --attach issue.json
      --workspace "$CI_PROJECT_URL.git" --budget 10 --attempts 2
      --verify "python3 -m unittest" --protect "tests/**"
    - 'orchestrator push last --branch "agent/$ISSUE-$CI_PIPELINE_ID" --pr --note "Closes #$ISSUE"'
    - orchestrator receipt last > receipt.json
  after_script:
    - orchestrator report last --output report.html
  artifacts:
    when: always
    paths: [report.html, receipt.json]
