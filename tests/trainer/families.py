"""Small tokenizers and templates in the style of each family, and a source that plays turns."""

from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer
from transformers import TokenizersBackend

from envfarm.config import Sampling
from envfarm_trainer.chat import ChatFormat
from trainer import tiny

# Drops the reasoning of turns before the last request, and packs outputs into one user turn.
HERMES = r"""
{%- set ns = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}
  {{- '<|im_start|>system\n' + tools | tojson + '\nAnswer as <tool_call>\n' }}
  {{- '{"name": ..., "arguments": ...}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- '<|im_start|>user' if loop.previtem.role != 'tool' }}
    {{- '\n<tool_response>' + m.content + '</tool_response>' }}
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
  {%- else %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {%- if m.reasoning_content and loop.index > ns.asked %}
      {{- '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- m.content }}
    {%- for call in m.tool_calls %}
      {{- '\n' if m.content or not loop.first }}
      {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is defined %}
    {{- '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}
  {%- endif %}
{%- endif %}
"""
# Writes any role, ignores `tool_calls`, and teaches calls only in its dated default system prompt.
GRANITE = r"""
{%- macro turn(role, text) %}
  {{- '<|start_of_role|>' + role + '<|end_of_role|>' + text + '<|end_of_text|>\n' }}
{%- endmacro %}
{%- if messages[0].role != 'system' %}
  {{- turn('system', strftime_now('%Y') + (' Use <|tool_call|> and a list.' if tools else '')) }}
{%- endif %}
{{- turn('tools', tools | tojson) if tools }}
{%- for m in messages %}{{ turn(m.role, m.content) }}{% endfor %}
{{- '<|start_of_role|>assistant<|end_of_role|>' if add_generation_prompt }}
"""
# Shows output as a JSON string, and refuses parallel calls.
LLAMA = r"""
{%- macro turn(role, text) %}
  {{- '<|start_header_id|>' + role + '<|end_header_id|>\n\n' + text + '<|eot_id|>' }}
{%- endmacro %}
{{- turn('system', tools | tojson) if tools }}
{%- for m in messages %}
  {%- if m.tool_calls %}
    {{- raise_exception('one at a time') if m.tool_calls[1:] }}
    {%- set f = m.tool_calls[0].function %}
    {{- turn('assistant', {'name': f.name, 'parameters': f.arguments} | tojson) }}
  {%- elif m.role == 'tool' %}{{ turn('ipython', m.content | tojson) }}
  {%- else %}{{ turn(m.role, m.content | trim) }}
  {%- endif %}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }}
"""
NO_TOOLS = r"""
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}
"""
ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('only user and assistant, in turn') }}{% endif %}{% endfor %}" + NO_TOOLS
)

_CHATML = ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]
_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_TAGS += ["<think>", "</think>"]
_GRANITE = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"]
_LLAMA = ["<|eot_id|>", "<|eom_id|>", "<|python_tag|>", "<|start_header_id|>", "<|end_header_id|>"]
# A template, its special tokens, its other added tokens, and its variables.
FAMILIES = {
    "hermes": (HERMES, _CHATML, _TAGS, {}),
    "thinking": (HERMES, _CHATML, _TAGS, {"enable_thinking": True}),
    "granite": (GRANITE, _GRANITE, [], {}),
    "llama": (LLAMA, _LLAMA, [], {}),
    "plain": (NO_TOOLS, _CHATML, [], {}),
    "alternating": (ALTERNATING, _CHATML, [], {}),
}
NAMES = [*FAMILIES, "tiny"]


def function(name, *required):
    properties = {key: {"type": "string"} for key in required}
    parameters = {"type": "object", "properties": properties, "required": [*required]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [function("read_file", "path"), function("submit")]


def assistant(text, *made, **fields):
    functions = [{"function": {"name": call.tool, "arguments": call.args}} for call in made]
    return {"role": "assistant", "content": text, "tool_calls": functions, **fields}


@cache
def _vocabulary() -> str:
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=340, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["name arguments parameters read_file path tool call"], trainer)
    return tokenizer.to_str()


def new_tokenizer(family, template=None):
    own, special, tags, _ = FAMILIES[family]
    backend = Tokenizer.from_str(_vocabulary())
    backend.add_special_tokens(special)
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return TokenizersBackend(
        tokenizer_object=backend, eos_token=special[0], chat_template=template or own
    )


@cache
def loaded(family):
    """A tokenizer, and its format."""
    if family == "tiny":
        return tiny.tokenizer(), ChatFormat(tiny.tokenizer(), family)
    tokenizer = new_tokenizer(family)
    return tokenizer, ChatFormat(tokenizer, family, Sampling(template=FAMILIES[family][3]))


class Scripted:
    """A `TokenSource` that samples the given turns, as far as each has room, and keeps a record."""

    routed_layers = 0

    def __init__(self, chat, turns, turn_tokens=1000):
        self.chat, self.turns = chat, iter(turns)
        self.sampling = Sampling(turn_tokens=turn_tokens)
        self.completions = []

    def context_tokens(self, at_most):
        return at_most

    async def call(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    async def complete(self, completion):
        for token in next(self.turns):
            completion.token_ids.append(token)
            completion.logprobs.append(-completion.random.random())
            completion.versions.append(len(self.completions))
            completion.stopped = token in self.chat.stops
            if completion.done:
                break
        self.completions.append(completion)

    def release(self, rollout):
        pass
