"""Each error names the boundary that broke, because blame decides the reward."""


class EnvfarmError(Exception):
    """A failure whose message is complete enough to print without a traceback."""


class InputError(EnvfarmError):
    """The user's config, task or flag is wrong. The CLI exits with status 2."""


class GuestError(EnvfarmError):
    """Code inside a VM wrecked it, shut it down or hung it. This is scored."""


class FarmError(EnvfarmError):
    """The host, an image build or a VMM failed. This is never scored."""


class StartError(FarmError):
    """A task's set-up, a service or a standby program failed inside its VM."""


class PolicyError(EnvfarmError):
    """The engine behind a policy failed. This is never scored."""


class PolicyDown(PolicyError):
    """None of its engines is up, so no other episode would fare better."""


class WeightsRefused(PolicyError):
    """The store did not have a version intact. The policy goes on with the one that it had."""


class ModelError(EnvfarmError):
    """A model that a grader asked gave no usable reply. This is never scored."""


class HarnessError(EnvfarmError):
    """A tool's own code failed. This is never scored."""


class GraderError(EnvfarmError):
    """A grader could not reach a verdict. This is never scored."""


class TrainerError(EnvfarmError):
    """A training process failed. This ends the run."""


class BudgetSpent(EnvfarmError):
    """The policy may spend no more. This ends the run, and is no episode's error."""


class ErrorBudgetExceeded(EnvfarmError):
    """Too many episodes ended in `error`. This ends the run."""
