# An image for `hpcrl submit --platform k8s`. Add your env's own packages to it.
#   docker build -t REGISTRY/hpcrl:TAG --build-arg EXTRAS=mpich,k8s,atari .
FROM python:3.11-slim-bookworm

ARG EXTRAS=mpich,k8s,tune
COPY pyproject.toml constraints.txt README.md /src/
COPY hpcrl /src/hpcrl
COPY k8s_adapter /src/k8s_adapter
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[${EXTRAS}]" \
    && rm -r /src \
    && useradd --uid 1000 --create-home hpcrl

USER 1000
CMD ["hpcrl", "--help"]
