# From the root of the checkout: docker build -f deploy/Dockerfile -t kvgate .
ARG PYTHON=3.11
# 1.88 or newer.
ARG RUST=1.95

FROM rust:${RUST}-slim-bookworm AS rust

# The full image has the C compiler that Rust needs, and the same Python and libc as the slim one.
FROM python:${PYTHON}-bookworm AS build
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
WORKDIR /src
COPY . .
RUN python -m venv --without-pip /opt/kvgate
RUN MATURIN_PEP517_ARGS=--locked python -m pip --python /opt/kvgate/bin/python install --no-cache-dir .

FROM python:${PYTHON}-slim-bookworm
COPY --from=build /opt/kvgate /opt/kvgate
ENV PATH=/opt/kvgate/bin:$PATH KVGATE_HOST=0.0.0.0 PYTHONUNBUFFERED=1
# The user is a number, since Kubernetes cannot check a name against runAsNonRoot.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["kvgate"]
CMD ["serve"]
