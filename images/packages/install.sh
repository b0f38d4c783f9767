#!/bin/sh
# Installs $PACKAGES. The builder reports a line that starts with "unfit base: " or
# "unknown packages: ".
set -euf
here=$(dirname "$0")

command -v apt-get >/dev/null ||
    { echo "unfit base: it has no apt-get, so environment.packages cannot be added."; exit 1; }

# Debian starts the servers that it installs, and a build may have the host's network.
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d

# The host's CA bundle gets apt through a company's proxy. The image does not go on trusting it.
set -- -o Acquire::Retries=3 -o Dpkg::Use-Pty=0 -o APT::Cmd::Pattern-Only=true
[ ! -s "$here/ca-bundle.pem" ] || set -- "$@" -o "Acquire::https::CaInfo=$here/ca-bundle.pem"
apt-get "$@" update --error-on=any

unknown=
for package in $PACKAGES; do
    [ -n "$(apt-cache "$@" showpkg "${package%%=*}" 2>/dev/null)" ] || unknown="$unknown $package"
done
[ -z "$unknown" ] || { echo "unknown packages:$unknown"; exit 1; }

# shellcheck disable=SC2086
DEBIAN_FRONTEND=noninteractive apt-get "$@" install --yes --no-install-recommends $PACKAGES
apt-get clean
set +f
rm -rf /var/lib/apt/lists/* "$here"
