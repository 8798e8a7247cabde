"""A server on loopback that speaks vLLM's and SGLang's wire formats over a transformers model."""

import asyncio
import base64
import io
import json
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np
import torch
from aiohttp import web
from transformers import AutoModelForCausalLM

from envfarm_trainer.routers import FAMILIES

# As a generation_config.json would set them. A client must override each.
DEFAULTS = {"top_k": 3, "top_p": 0.5, "min_p": 0.2, "repetition_penalty": 1.3}
NEUTRAL = {"top_k": (0, -1), "top_p": (1,), "min_p": (0,), "repetition_penalty": (1,)}


@dataclass
class Output:
    label: str
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    likeliest: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    finish: str = "length"


@dataclass(eq=False)
class StandIn:
    folder: str
    dialect: str = "vllm"
    dtype: torch.dtype = torch.float32
    name: str | None = None
    context: int = 512
    key: str | None = None
    raw_logprobs: bool = False
    with_routes: bool = True
    routes_on_abort: bool = True
    dev_mode: bool = True
    info_prefix: str = ""
    on_reload: str = "load"
    """Or `ignore`, `half`, `garble`, `nan` or `fail`."""
    port: int = 0

    async def start(self):
        """As a launch does, this forgets all weights that it was given."""
        self.model = self._load(self.folder)
        self.label, self.loads, self.aborts = "default", 0, 0
        self.prompts, self.loads_by_salt = [], defaultdict(set)
        self.faults = defaultdict(deque)
        """By path, or under `generate`: what takes the place of the next replies."""
        self.hold_after = None
        """A request waits, once it has this many tokens, to be aborted."""
        self.holding = 0
        self.resumed, self.thawed = asyncio.Event(), asyncio.Event()
        self.resumed.set()
        self.thawed.set()
        app = web.Application(middlewares=[self._misbehave])
        app.add_routes(self._vllm_routes() if self.dialect == "vllm" else self._sglang_routes())
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def stop(self):
        if self._runner.server:
            await self._runner.cleanup()

    @web.middleware
    async def _misbehave(self, request, handler):
        await self.thawed.wait()
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response(
                {"error": f"not {request.headers.get('Authorization')}"}, status=401
            )
        if faults := self.faults[
            "generate" if request.path.endswith("/generate") else request.path
        ]:
            return await faults.popleft()(request, handler)
        return await handler(request)

    def _load(self, folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype).eval()

    @torch.no_grad()
    def _reload(self, folder):
        assert not self.resumed.is_set()
        self.loads += 1
        new = list(self._load(folder).parameters())
        for number, (old, given) in enumerate(zip(self.model.parameters(), new, strict=True)):
            if self.on_reload == "garble":
                old.copy_(torch.randn_like(old) * 3)
            elif self.on_reload == "nan":
                old.fill_(torch.nan)
            elif self.on_reload == "load" or (self.on_reload != "ignore" and number % 2):
                old.copy_(given)
        return self.on_reload != "fail"

    async def _generate(self, prompt, most, settings, seed, salt, alternatives):
        if any((DEFAULTS | settings)[name] not in NEUTRAL[name] for name in DEFAULTS):
            raise web.HTTPBadRequest(text="the server's defaults would shape this request")
        if len(prompt) + most > self.context:
            raise web.HTTPBadRequest(text=f"the maximum context length is {self.context} tokens")
        await self.resumed.wait()
        self.prompts.append(prompt)
        self.loads_by_salt[salt].add(self.loads)
        output, aborts, cache = Output(self.label), self.aborts, None
        random = torch.Generator().manual_seed(seed)
        stops = {*settings["stop_token_ids"], self.model.generation_config.eos_token_id}
        while len(output.tokens) < most:
            await self._take_a_breath(output, aborts)
            if self.aborts != aborts:
                output.finish = "abort"
                break
            logits, cache = self._forward(output.tokens[-1:] or prompt, cache, output)
            logprobs = (logits / settings["temperature"]).log_softmax(-1)
            token = torch.multinomial(logprobs.exp().nan_to_num(1), 1, generator=random).item()
            told = logits.log_softmax(-1) if self.raw_logprobs else logprobs
            output.tokens.append(token)
            output.logprobs.append(told[token].item())
            best = told.topk(alternatives)
            output.likeliest.append(list(zip(best[0].tolist(), best[1].tolist(), strict=True)))
            if token in stops and not settings["ignore_eos"]:
                output.finish = "stop"
                break
        return output

    async def _take_a_breath(self, output, aborts):
        await asyncio.sleep(0)
        if len(output.tokens) == self.hold_after:
            self.holding += 1
            while self.aborts == aborts and self.hold_after is not None:
                await asyncio.sleep(0.005)

    @torch.no_grad()
    def _forward(self, ids, cache, output):
        config = self.model.config
        family = FAMILIES.get(config.model_type)
        top_k = config.num_experts_per_tok if family else 0
        rows = np.zeros((len(ids), config.num_hidden_layers, top_k), np.int32)

        def note(layer):
            return lambda _, __, out: rows.__setitem__((slice(None), layer), out[2].numpy())

        hooks = [
            module.register_forward_hook(note(int(name.split(".")[2])))
            for name, module in self.model.named_modules()
            if family and name.endswith(family.router_path)
        ]
        result = self.model(input_ids=torch.tensor([ids]), cache=cache, use_cache=True)
        for hook in hooks:
            hook.remove()
        output.rows += list(rows)
        return result.logits[0, -1].float(), result.cache

    def _routes(self, output, start):
        lost = output.finish == "abort" and not self.routes_on_abort
        if self.with_routes and output.tokens and output.rows[0].size and not lost:
            return np.array(output.rows[start:])
        return None

    async def _pause(self, request):
        self.resumed.clear()
        self.aborts += 1
        self.hold_after = None
        return web.json_response({"status": "paused"})

    async def _resume(self, request):
        self.resumed.set()
        return web.json_response({"status": "resumed"})

    async def _relabel(self, request):
        self.label = (await request.json())["new_version"]
        return web.json_response({"success": True, "new_version": self.label})

    def _vllm_routes(self):
        async def reload(request):
            body = await request.json()
            assert body["method"] == "reload_weights"
            if self._reload(body["kwargs"]["weights_path"]):
                return web.json_response({"results": [None]})
            return web.json_response({"error": {"message": "Worker failed"}}, status=500)

        card = {"id": "alias", "root": self.name or self.folder, "max_model_len": self.context}
        controls = [
            web.get("/weight_info", _says(lambda: {"weight_version": self.label})),
            web.post("/pause", self._pause),
            web.post("/resume", self._resume),
            web.post("/update_weight_version", self._relabel),
            web.post("/collective_rpc", reload),
        ]
        return [
            web.get("/health", status(200, "")),
            web.get("/v1/models", _says(lambda: {"object": "list", "data": [card]})),
            web.post("/inference/v1/generate", self._vllm_generate),
            *(controls if self.dev_mode else []),
        ]

    async def _vllm_generate(self, request):
        def entry(logprob, token):
            return {"token_id": token, "logprob": -9999.0 if np.isnan(logprob) else logprob}

        body = await request.json()
        settings = body["sampling_params"]
        most, seed, listed = settings["max_tokens"], settings["seed"], settings["logprobs"]
        output = await self._generate(
            body["token_ids"], most, settings, seed, body["cache_salt"], listed
        )
        content = []
        for *sampled, best in zip(output.logprobs, output.tokens, output.likeliest, strict=True):
            top = [sampled, *(each for each in best if each[1] != sampled[1])][: listed or 1]
            content.append(entry(*sampled) | {"top_logprobs": [entry(*each) for each in top]})
        npy = io.BytesIO()
        if (routes := self._routes(output, settings["routed_experts_prompt_start"])) is not None:
            np.save(npy, routes.astype(np.uint8))
        choice = {
            "index": 0,
            "finish_reason": output.finish,
            "token_ids": output.tokens,
            "logprobs": {"content": content},
            "routed_experts": base64.b64encode(npy.getvalue()).decode() or None,
            "weight_versions": [{"version": output.label, "start": 0, "end": len(content)}],
        }
        return web.json_response({"choices": [choice]})

    def _sglang_routes(self):
        async def update(request):
            body = await request.json()
            if not self._reload(body["model_path"]):
                return web.json_response({"success": False, "message": "Worker failed"}, status=400)
            self.label = body["weight_version"]
            return web.json_response({"success": True, "message": "Succeeded"})

        launch = {"model_path": self.name or self.folder, "max_req_input_len": self.context}
        return [
            web.get(f"/{self.info_prefix}server_info", _says(lambda: launch)),
            web.get(
                f"/{self.info_prefix}model_info", _says(lambda: {"weight_version": self.label})
            ),
            web.post("/generate", self._sglang_generate),
            web.post("/pause_generation", self._pause),
            web.post("/continue_generation", self._resume),
            web.post("/update_weight_version", self._relabel),
            web.post("/update_weights_from_disk", update),
        ]

    async def _sglang_generate(self, request):
        def entries(pairs):
            return [
                [None if np.isnan(logprob) else logprob, token, None] for logprob, token in pairs
            ]

        body = await request.json()
        settings = body["sampling_params"]
        most, seed = settings["max_new_tokens"], settings["sampling_seed"]
        output = await self._generate(
            body["input_ids"], most, settings, seed, body["cache_salt"], body["top_logprobs_num"]
        )
        meta = {
            "finish_reason": {"type": output.finish},
            "weight_version": output.label,
            "output_token_logprobs": entries(zip(output.logprobs, output.tokens, strict=True)),
        }
        if body["top_logprobs_num"]:
            meta["output_top_logprobs"] = list(map(entries, output.likeliest))
        if body.get("return_routed_experts"):
            routes = self._routes(output, body["routed_experts_start_len"])
            if routes is not None:
                meta["routed_experts"] = base64.b64encode(routes.astype("<i4").tobytes()).decode()
        return web.json_response({"text": "", "output_ids": output.tokens, "meta_info": meta})


def _says(value):
    async def handle(request):
        return web.json_response(value())

    return handle


def status(code, text="trouble", **headers):
    async def handle(request, handler=None):
        return web.Response(status=code, text=text, headers=headers)

    return handle


async def cut(request, handler):
    """Half of the true reply."""
    body = (await handler(request)).body
    response = web.StreamResponse(headers={"Content-Length": str(len(body))})
    await response.prepare(request)
    await response.write(body[: len(body) // 2])
    request.transport.abort()
    return response


async def hang(request, handler):
    await asyncio.Event().wait()


def edited(change):
    """The true reply, after `change` has had its JSON."""

    async def handle(request, handler):
        reply = json.loads((await handler(request)).body)
        change(reply)
        return web.json_response(reply)

    return handle
