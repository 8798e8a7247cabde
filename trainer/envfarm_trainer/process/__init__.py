"""A training process, or several ranks of one, seen from the parent."""

from envfarm.errors import TrainerError
from envfarm.policy.seats import Seat
from envfarm_trainer.process.several import Torchrun
from envfarm_trainer.process.single import Seated
from envfarm_trainer.process.single import TrainingProcess as TrainingProcess


async def start(threads: int | None, ranks: int, seat: Seat | None = None) -> TrainingProcess:
    # The tokenizers library has a thread pool of its own.
    limits = {"RAYON_NUM_THREADS": str(threads)} if threads else {}
    process = Seated(seat) if seat else TrainingProcess() if ranks == 1 else Torchrun(ranks)
    try:
        await process.launch(limits)
    except OSError as error:
        raise TrainerError(f"cannot start the trainer: {error}") from None
    return process
