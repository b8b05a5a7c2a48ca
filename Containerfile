# An image that needs only the host's NVIDIA driver. docs/guides/install.md says how to build and run it.

# Debian 11 has glibc 2.31, so the tarball also runs on Ubuntu 20.04 and RHEL 9.
FROM docker.io/library/rust:1.95-bullseye AS build
WORKDIR /source
COPY . .
RUN scripts/dist /dist \
    && mkdir /unpacked \
    && tar -xzf /dist/*.tar.gz -C /unpacked --strip-components=1

FROM scratch AS tarball
COPY --from=build /dist /

FROM docker.io/library/debian:bookworm-slim
RUN useradd --uid 1000 --create-home fluxcore \
    && install -d -m 1777 /models /cache /output
COPY --from=build /unpacked /usr/local

# NVIDIA's container toolkit mounts the driver if it sees these.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A container that was given no card must fail, and not render on the CPU. To bind this address, `serve` needs a key.
ENV FLUXCORE_DEVICE=cuda FLUXCORE_BIND=0.0.0.0 FLUXCORE_MODELS_DIR=/models FLUXCORE_CACHE_DIR=/cache

USER 1000
WORKDIR /output
EXPOSE 7680
ENTRYPOINT ["fluxcore"]
CMD ["serve"]
