"""The policy on a cluster: copies of it in actors, which hosts ask a turn at a time."""

from envfarm.cluster.pools.client import HostPolicy as HostPolicy
from envfarm.cluster.pools.stand_in import Pools as Pools
