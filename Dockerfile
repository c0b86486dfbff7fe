# docker build --target cpu --tag inferloom:cpu .
# docker build --target cuda --tag inferloom:cuda .

FROM python:3.11-slim-bookworm AS python

FROM python AS install-cpu
WORKDIR /src
COPY pyproject.toml requirements-dev.txt README.md LICENSE ./
COPY client client
COPY server server
RUN python -m venv /opt/inferloom \
    && /opt/inferloom/bin/pip install --no-cache-dir --compile --constraint requirements-dev.txt .

# The CUDA compiler and runtime come as wheels, and the driver from the host, so no CUDA base image is needed.
FROM install-cpu AS install-cuda
RUN /opt/inferloom/bin/pip install --no-cache-dir --compile --constraint requirements-dev.txt ".[cuda]"

FROM python AS runtime
# The base image ships its standard library with no bytecode, which a user other than root could never save.
RUN python -m compileall -q -x '/(test|tests|site-packages)/' /usr/local/lib \
    && useradd --uid 10001 --user-group --create-home inferloom \
    && install -d -o inferloom -g inferloom /models /var/cache/inferloom /var/lib/inferloom
COPY deploy/healthcheck.py /opt/healthcheck.py
ENV PATH=/opt/inferloom/bin:$PATH \
    INFERLOOM_HOST=0.0.0.0 \
    XDG_CACHE_HOME=/var/cache/inferloom
USER 10001:10001
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["inferloom"]
CMD ["serve", "/models"]

FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=install-cuda /opt/inferloom /opt/inferloom

FROM runtime AS cpu
COPY --from=install-cpu /opt/inferloom /opt/inferloom
