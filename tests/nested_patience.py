"""A pytest plugin for the emulated host, where everything is slow."""

from envfarm.farm import fleet, line
from envfarm.farm.backends import firecracker_process, probe

probe.PROBE_SECONDS = fleet.START_SECONDS = firecracker_process.START_SECONDS = 900
line.ANSWER_SECONDS = firecracker_process.API_SECONDS = 300
