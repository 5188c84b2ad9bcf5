# Any Debian base from bookworm on.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3 tini \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /var/cache/debconf/*-old

FROM python AS build
RUN apt-get update && apt-get install --yes --no-install-recommends binutils python3-venv
ARG EXTRAS=cuda,encryption,s3,valkey
# For a package mirror.
ARG PIP_INDEX_URL
ARG PIP_CERT
COPY . /source
# botocore only finds credentials, so it keeps only the models of the services that issue them.
RUN python3 -m venv /opt/tierd \
 && /opt/tierd/bin/pip install --no-cache-dir "/source[${EXTRAS}]" \
 && /opt/tierd/bin/pip uninstall --yes pip setuptools \
 && find /opt/tierd -type d -path '*/numpy/*' -name tests -prune -exec rm -r {} + \
 && find /opt/tierd -type d -path '*/botocore/data/*' -prune \
      ! -name 'sts' ! -name 'sso*' ! -name signin -exec rm -r {} + \
 && find /opt/tierd -name '*.so' \( -path '*/cuda/*' -o -path '*/uvloop/*' \
      -o -path '*/cryptography/*' \) -exec strip {} +

FROM python
COPY --from=build /opt/tierd /opt/tierd
RUN groupadd --gid 10001 tierd \
 && useradd --uid 10001 --gid tierd --no-create-home --shell /usr/sbin/nologin tierd \
 && install --directory --owner tierd --group tierd /run/tierd /var/lib/tierd
ENV PATH=/opt/tierd/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENV TIERD_SOCKET=/run/tierd/tierd.sock
USER 10001:10001
EXPOSE 9470
# CUDA IPC fails between two processes with the same number, and an engine is often PID 1.
ENTRYPOINT ["tini", "--", "tierd"]
CMD ["serve"]
