# Build from the project's root: docker build -f deploy/Dockerfile -t suel .
FROM python:3.15-slim AS build
COPY . /source
RUN python -m venv /opt/suel \
    && /opt/suel/bin/pip install --no-cache-dir --only-binary :all: \
    --constraint /source/constraints.txt /source

FROM python:3.15-slim
COPY --from=build /opt/suel /opt/suel
RUN useradd --uid 10001 --no-log-init suel && install -d -o suel -m 700 /var/lib/suel
ENV PATH=/opt/suel/bin:$PATH SUEL_HOME=/var/lib/suel
USER 10001
WORKDIR /var/lib/suel
VOLUME /var/lib/suel
EXPOSE 7443
HEALTHCHECK CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:7444/healthz')"]
ENTRYPOINT ["suel"]
CMD ["serve", "--roster", "/etc/suel/consortium.toml", "--listen", "0.0.0.0:7443", "--admin", "0.0.0.0:7444"]
