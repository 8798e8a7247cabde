"""`openai:MODEL` as a policy to evaluate."""

from envfarm.config import Sampling
from envfarm.errors import InputError, ModelError
from envfarm.policy.openai.conversation import ChatConversation
from envfarm.policy.openai.forwarding import ForwardedThread
from envfarm.policy.openai.served import ServedModel
from envfarm.policy.protocol import Conversation, Prompt
from envfarm.policy.service import Spending
from envfarm.policy.threads import Thread
from envfarm.task import Task


class OpenAIPolicy:
    why_untrainable = (
        "a chat API returns no token ids, and training needs the exact ones that were sampled;"
        " train with hf:, vllm: or sglang:, or pass --tasks and leave out --steps and [train]"
    )

    def __init__(self, argument: str, sampling: Sampling) -> None:
        if not argument:
            raise InputError("needs the server's name for a model, as in openai:MODEL")
        self._model = ServedModel(argument, sampling)
        self._source = "sampling.api.base_url" if sampling.api.base_url else "OPENAI_BASE_URL"

    def check(self, task: Task) -> None:
        pass

    async def open(self) -> None:
        await self._model.client.open()
        try:
            await self._model.client.reach()
        except ModelError as error:
            raise InputError(f"policy openai: {error}; check {self._source}") from None

    async def close(self) -> None:
        await self._model.client.close()

    def converse(self, prompt: Prompt) -> Conversation:
        return ChatConversation(self._model, prompt)

    def thread(self, max_tokens: int) -> Thread:
        return ForwardedThread(self._model, max_tokens)

    def spending(self) -> Spending:
        return self._model.meter.total(self._model.client.usage.requests)

    def carry_over(self, earlier: Spending) -> None:
        self._model.meter.add(earlier)
        self._model.client.usage.requests += earlier.requests

    def check_access(self) -> None:
        if self._model.bad_setting and not self._model.client.answers:
            raise self._model.bad_setting
