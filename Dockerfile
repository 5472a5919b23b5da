# nftables is only for `doctor` and `plan`, to put other people's rules into words.
FROM debian:12-slim AS runtime
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates iptables nftables openvpn python3 wireguard-tools \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /var/cache/debconf/*-old /var/log/apt

FROM runtime AS wireguard-go
COPY scripts/build-wireguard-go /
RUN apt-get update && /build-wireguard-go /wireguard-go

FROM runtime AS build
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-pip
ARG PIP="pip --python /opt/kubeletdnat/bin/python --no-cache-dir --disable-pip-version-check"
# `make lock` writes this file. It holds setuptools too, so that the build fetches nothing unlocked.
COPY requirements.lock /src/
RUN python3 -m venv --without-pip /opt/kubeletdnat \
    && $PIP install --no-compile --require-hashes --only-binary :all: --requirement /src/requirements.lock
COPY . /src
# The root is read-only, so what is not compiled here would be compiled at every start.
RUN $PIP install --no-compile --no-index --no-build-isolation /src \
    && $PIP uninstall --yes setuptools \
    && /opt/kubeletdnat/bin/python -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/kubeletdnat/lib

FROM runtime
COPY --from=build /opt/kubeletdnat /opt/kubeletdnat
COPY --from=wireguard-go /wireguard-go /usr
RUN ln -s /opt/kubeletdnat/bin/kubeletdnat /opt/kubeletdnat/bin/kubeletdnat-controller /usr/local/bin/
# A pod's /dev/shm is writable, and needs no emptyDir, which would stop `kubectl drain`.
RUN ln -s /dev/shm /run/wireguard && ln -s /dev/shm/xtables.lock /run/xtables.lock \
    && find / -xdev -type f -perm /6000 -exec chmod ug-s {} +
# No USER: Kubernetes gives capabilities to uid 0 alone.
ENTRYPOINT ["/usr/local/bin/kubeletdnat"]
CMD ["run"]
