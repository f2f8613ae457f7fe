FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo install --locked --path crates/counterfoil --root /out

FROM debian:bookworm-slim
RUN apt-get update \
  && apt-get install --yes --no-install-recommends ca-certificates \
  && rm -rf /var/lib/apt/lists/* \
  && useradd --system --uid 3800 --create-home --home-dir /data counterfoil
COPY --from=build /out/bin/counterfoil /usr/local/bin/
USER 3800
# The config, and with it each SQLite file and index that it names.
WORKDIR /data
VOLUME /data
EXPOSE 3800
ENTRYPOINT ["counterfoil", "--log-format", "json"]
CMD ["run"]
