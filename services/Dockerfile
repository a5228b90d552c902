# The one image of the head, the servers' nodes and the trainers' nodes. Build it from the repository's root.
FROM python:3.11-slim

# Dependencies have a layer of their own, which a change to the source leaves alone.
ARG EXTRAS=cluster
COPY pyproject.toml services/requirements.py /opt/psfluid/
RUN cd /opt/psfluid && python requirements.py $EXTRAS >requirements.txt && pip install --no-cache-dir -r requirements.txt

# Without this file, Ray's head asks the clouds' metadata addresses which provider it is on.
ENV HOME=/home/psfluid USER=psfluid RAY_USAGE_STATS_ENABLED=0
RUN useradd --uid 1000 --user-group --create-home psfluid \
    && echo 'provider: {type: local}' >$HOME/ray_bootstrap_config.yaml \
    && install -d -o psfluid -g psfluid /data /scratch /secrets

COPY README.md /opt/psfluid/
COPY psfluid /opt/psfluid/psfluid
RUN pip install --no-cache-dir --no-deps /opt/psfluid
COPY services/entrypoint services/node services/healthy /usr/local/bin/

# Ray gives a stopped job 3 seconds, which is too few for a last checkpoint.
ENV RAY_JOB_STOP_WAIT_TIME_S=120
WORKDIR /data
ENTRYPOINT ["entrypoint"]
CMD ["psfluid", "--help"]
