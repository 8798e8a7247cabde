"""The chat template of the models that mid-training makes from scratch."""

# A model this small learns its tools from transcripts. A system prompt and schemas would be most of
# its context and tell it nothing, so the template leaves them out.
# Checkpoints are recognised by this exact text: to change it, add a second template.
TINY_TEMPLATE = r"""
{%- for message in messages if message.role != 'system' %}
    {{- '<|' + message.role + '|>' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {%- set body = {'name': call.function.name, 'arguments': call.function.arguments} %}
        {{- '<tool_call>' + body | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- '<|end|>' }}
{%- endfor %}
{{- '<|assistant|>' if add_generation_prompt else '' }}
""".strip()
