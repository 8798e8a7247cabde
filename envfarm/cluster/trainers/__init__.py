"""The trainer of a run on a cluster: beside the controller, or where Ray has `cluster.trainer`."""

from dataclasses import replace

from envfarm import plugins
from envfarm.cluster.depot import Depot
from envfarm.cluster.session import Session
from envfarm.cluster.trainers.placed import PlacedEngineTrainer, PlacedTrainer
from envfarm.cluster.trainers.reservation import check_resources
from envfarm.config import RunConfig
from envfarm.errors import InputError
from envfarm.policy.learning import EngineTrainer, Trainer, TrainerSetup
from envfarm.policy.seats import SeatedTrainer


def place_trainer(
    setup: TrainerSetup, config: RunConfig, session: Session, depot: Depot
) -> Trainer:
    """`setup.store` is what `Depot.share_store` gave."""
    kind = plugins.load("trainers", "trainer", setup.config.trainer)
    local: Trainer = kind(replace(setup, store=depot.nearby(setup.store)))
    if not (config.cluster and config.cluster.trainer):
        return local
    check_resources(config.cluster.trainer, setup.config)
    if setup.config.ranks > 1 and not isinstance(local, SeatedTrainer):
        raise InputError("cluster.trainer: this train.trainer cannot spread its ranks over nodes")
    if isinstance(local, EngineTrainer):
        return PlacedEngineTrainer(setup, session, depot, local.replays_routes)
    return PlacedTrainer(setup, session, depot)
