# The server. It needs only the host's GPU driver; docs/installing.md has the commands.

FROM rust:1-trixie AS build
WORKDIR /source
COPY . .
# For --version, as .git stays outside.
ARG M3_COMMIT
RUN cargo install --locked --path . --root /built

FROM debian:trixie-slim
# Mesa is the Vulkan driver for AMD and Intel. NVIDIA's container toolkit brings in the host's CUDA and Vulkan drivers,
# and the second needs libEGL and libXext.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libegl1 libvulkan1 libxext6 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home --home-dir /data m3
COPY --from=build /built/bin/ /usr/local/bin/
# `--runtime nvidia` shows a container no card without the first.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility

# Downloads, converted packages, the driver's compiled kernels and the songs all go here.
ENV HOME=/data
VOLUME /data
WORKDIR /data
USER 1000
EXPOSE 8000
# On this address the server refuses to start without M3_API_KEY or --no-api-key.
ENTRYPOINT ["m3-run", "serve", "--host", "0.0.0.0"]
