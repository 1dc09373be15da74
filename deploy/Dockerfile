# From the project's root: docker build --file deploy/Dockerfile --tag fabwatch:0.1.0 .
FROM python:3.11-slim-trixie AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY fabwatch fabwatch
COPY exporters exporters
COPY rules rules
RUN python -m venv /opt/fabwatch \
    && /opt/fabwatch/bin/pip install --no-cache-dir --constraint requirements.lock '.[gnmi]'

# Multi-plane XDR needs infiniband-diags 56, and QSFP112 modules need an ethtool newer than 6.5.
FROM python:3.11-slim-trixie
# systemd is here for journalctl.
# lldpd is here for lldpctl, which Debian would make setuid and let only the group adm run.
RUN dpkg-statoverride --add root root 0755 /usr/sbin/lldpcli \
    && apt-get update \
    && apt-get install --yes --no-install-recommends ethtool infiniband-diags lldpd systemd tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10490 --user-group --no-create-home fabwatch \
    && install --directory --owner fabwatch --group fabwatch /var/lib/fabwatch
COPY --from=build /opt/fabwatch /opt/fabwatch
# This puts the state folder at /var/lib/fabwatch for any user.
ENV PATH=/opt/fabwatch/bin:$PATH XDG_STATE_HOME=/var/lib
USER 10490:10490
EXPOSE 10490
ENTRYPOINT ["tini", "--", "fabwatch"]
CMD ["demo", "--listen", "0.0.0.0:10490"]
