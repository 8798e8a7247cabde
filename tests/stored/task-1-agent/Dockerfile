FROM scratch
COPY agent.py /opt/agent/
