# Adds conda-forge's CPU build of llama.cpp to tierd's image. See llama.yaml.
FROM docker.io/mambaorg/micromamba:2 AS llama
USER root
RUN micromamba create --yes --prefix /opt/llama --override-channels -c conda-forge \
      'llama.cpp=9222=cpu*'

FROM tierd:0.1.0-llama
COPY --from=llama /opt/llama /opt/llama
