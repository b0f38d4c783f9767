# Save as .gitlab-ci.yml. Sandboxes mount nothing, so an engine in another container serves.
agent-tests:
  image: python:3.12
  services:
    - docker:28-dind
  variables:
    DOCKER_HOST: tcp://docker:2376
    DOCKER_TLS_CERTDIR: /certs
    DOCKER_TLS_VERIFY: "1"
    DOCKER_CERT_PATH: /certs/client
  script:
    - pip install pytest "git+https://git.example.com/you/sandbox-orchestrator"
    - orchestrator image build
    - pytest
