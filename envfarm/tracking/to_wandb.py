"""A Weights & Biases run that has the id of ours, and gets only the config and the metrics."""

import shlex
import shutil
import threading
from pathlib import Path

import wandb

from envfarm.config.tracking import Tracking
from envfarm.errors import InputError
from envfarm.tracking.points import Point
from envfarm.tracking.sink import Run

_PRIVATE = {
    "console": "off",
    "silent": True,
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "label_disable": True,
    "sagemaker_disable": True,
    "sync_tensorboard": False,
    "host": "envfarm",
    "program": "envfarm",
    "x_save_requirements": False,
    # The system monitor also asks a cloud's metadata address.
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
}
_OFFLINE = ("offline", "dryrun")
_LOGIN_SECONDS = 10
_ADVICE = "set WANDB_API_KEY, run `wandb login`, or set WANDB_MODE=offline"


class Sink:
    def __init__(self, settings: Tracking) -> None:
        self._settings = settings
        self._stopped = threading.Event()

    def log_in(self) -> None:
        try:
            self._theirs = wandb.setup(wandb.Settings(**_PRIVATE)).settings
            if self._theirs.mode in (*_OFFLINE, "disabled"):
                return
            if not wandb.login(prompt=False, verify=False):
                raise InputError(f"no key for {self._theirs.base_url}; {_ADVICE}")
        except (wandb.Error, ValueError) as error:
            raise InputError(f"cannot log in: {error}") from None
        self._verify()

    def _verify(self) -> None:
        url = self._theirs.base_url
        try:
            wandb.Api(timeout=_LOGIN_SECONDS)
        except wandb.errors.AuthenticationError as error:
            reply = getattr(error.__cause__, "response", None)
            if reply is None:
                raise TimeoutError(f"no answer from {url}") from None
            # The second is its word for a server that answers 200 and names no account.
            if reply.http_status in (401, 403) or "invalid credentials" in reply.message:
                raise InputError(f"{url} refused the key; {_ADVICE}") from None
            raise

    def open(self, run: Run) -> tuple[int, str]:
        is_offline = self._theirs.mode in _OFFLINE
        # Offline, nothing says what W&B has, so one new folder gets it all and replaces the old.
        earlier = list(run.path.glob(f"wandb/offline-run-*-{run.id}*")) if is_offline else []
        self._run = wandb.init(
            dir=run.path,
            id=run.id,
            name=self._theirs.run_name or run.path.name,
            project=self._settings.project or self._theirs.project or "envfarm",
            entity=self._settings.entity,
            config=run.config,
            allow_val_change=True,
            resume=None if is_offline else "allow",
            settings=wandb.Settings(stop_on_fatal_error=True, stop_fn=self._stopped.set),
        )
        for folder in earlier:
            shutil.rmtree(folder)
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        if is_offline:
            return 0, f"wandb sync {shlex.quote(str(Path(self._run.dir).parent))}"
        return self._run.step, self._run.url or self._theirs.mode

    def send(self, point: Point) -> None:
        self._check()
        # W&B's own step may never repeat, and held-out results share that of a training step.
        self._run.log({"step": point.step, **point.metrics}, step=point.position, commit=True)

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))
        self._check()

    def _check(self) -> None:
        if self._stopped.is_set():
            raise ConnectionError("W&B refused an upload, or the run was stopped on its page")
