# A sandbox image with the Debian packages of `environment.packages` on top.
ARG BASE
FROM $BASE

USER 0:0
ARG PACKAGES
COPY install.sh ca-bundle.pem /orchestrator-build/
RUN ["/bin/sh", "/orchestrator-build/install.sh"]
USER 1000:1000
