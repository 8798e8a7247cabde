"""A real llama.cpp server on loopback. The program and its model are made once, in a cache."""

import json
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from support import CACHE, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKAGE = "llama.cpp=*=cpu*"


@contextmanager
def llama_server(log, key, context, *options):
    programs, weights = _prepare()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [programs / "llama-server", "--model", weights, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--api-key", key, "--ctx-size", str(context)]
    command += ["--parallel", "1", "--threads", "1", "--cache-ram", "0", "--offline", *options]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            wait_for(lambda: process.poll() is not None or _is_healthy(port))
            assert process.poll() is None, log.read_text()
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _is_healthy(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}/health", timeout=10):
            return True
    except OSError:
        return False


def _prepare():
    CACHE.mkdir(parents=True, exist_ok=True)
    prefix, weights = CACHE / "llama.cpp", CACHE / "smollm2-135m-q8_0.gguf"
    with FileLock(CACHE / "lock"):
        if not weights.exists():
            assert shutil.which("micromamba"), "these tests install llama.cpp with micromamba"
            create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", PACKAGE]
            subprocess.run(create, check=True)
            full, partial = CACHE / "f32.gguf", CACHE / "partial.gguf"
            _write_gguf(full)
            quantize = [prefix / "bin/llama-quantize", full, partial, "Q8_0"]
            subprocess.run(quantize, check=True, capture_output=True)
            full.unlink()
            partial.rename(weights)
    return prefix / "bin", weights


def _write_gguf(path):
    import gguf
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    _add_shape(writer, config)
    _add_vocabulary(writer, folder)
    _add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_vocabulary(writer, folder):
    import gguf

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens, kinds = sorted(ids, key=ids.get), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def _add_weights(writer, folder, config):
    import gguf
    from safetensors.torch import load_file

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves against each other; llama.cpp, neighbours.
            weight = weight.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.float().numpy())
