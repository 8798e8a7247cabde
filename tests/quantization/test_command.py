import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from envfarm.errors import EnvfarmError, InputError
from envfarm_trainer import models
from envfarm_trainer.quantization import quantize
from quantization.samples import TEXT, quantized, saved, small_model
from serving.rig import LEGACY, served
from support import envfarm
from trainer.tiny import tokenizer
from trainer.trainees import LORA, open_trainee

pytestmark = [pytest.mark.heavy, LEGACY]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = small_model("qwen3_moe")
    model.generation_config.update(do_sample=True, top_p=0.8)
    return saved(model, tmp_path_factory.mktemp("a model"))


@pytest.fixture(scope="module")
def packed(original, tmp_path_factory):
    quantized(original, "NVFP4A16", out := tmp_path_factory.mktemp("packed") / "out")
    return out


def refuses(message, model, parent, form="nvfp4", **options):
    before = set(parent.iterdir())
    with pytest.raises(InputError, match=message) as refusal:
        quantize(str(model), form, parent / "out", **options)
    assert "\n" not in str(refusal.value) and set(parent.iterdir()) == before


def test_the_command_needs_no_other_flag_and_no_network(original, tmp_path):
    arguments = ("weights", "quantize", original, "--format", "FP8", "-o", "new dir/out", "--json")
    result = envfarm(*arguments, cwd=tmp_path, HF_HUB_OFFLINE=1, OMP_NUM_THREADS=1)
    report, out = json.loads(result.stdout), tmp_path / "new dir/out"
    assert (result.returncode, report["error"], report["out"]) == (0, None, str(out))
    assert 0 < report["kl_weights_only"] < report["kl"] < 0.01 and report["tokens"] == 2048
    assert [line.partition(":")[0] for line in result.stderr.splitlines()] == [
        "new dir/out",
        "Size",
        "KL(original || quantized)",
        "Same likeliest token",
    ]
    assert "activations quantized too" in result.stderr
    assert [path.name for path in (*tmp_path.iterdir(), *out.parent.iterdir())] == [
        "new dir",
        "out",
    ]
    kept = AutoTokenizer.from_pretrained(out)
    assert kept.chat_template == tokenizer().chat_template
    assert kept.encode(TEXT) == tokenizer().encode(TEXT)
    assert GenerationConfig.from_pretrained(out).top_p == 0.8

    again = envfarm(*arguments, cwd=tmp_path)
    assert again.returncode == 2 and "already exists" in json.loads(again.stdout)["error"]


async def test_the_result_is_served(packed):
    prompt = tokenizer().encode(TEXT)
    async with served(f"hf:{packed}") as client:
        answer = await client.completions.create(model="", prompt=prompt, max_tokens=1, logprobs=0)
    sampled = answer.choices[0].logprobs
    logits = models.load_model(str(packed), torch.device("cpu"))(torch.tensor([prompt])).logits
    expected = logits[0, -1].log_softmax(-1)[sampled.token_ids[0]].item()
    assert sampled.token_logprobs == [pytest.approx(expected, abs=1e-4)]


@pytest.mark.parametrize("config", [{}, LORA])
def test_training_from_the_result_is_refused(packed, config):
    with pytest.raises(InputError, match=r"cannot train model .*: it is quantized"):
        open_trainee(str(packed), **config)


def test_nvfp4_experts_from_another_tool_are_not_served_wrong(packed, tmp_path):
    path = shutil.copytree(packed, tmp_path / "theirs") / "config.json"
    path.write_text(path.read_text().replace(models.UNIT_SCALES, "other"))
    with pytest.raises(InputError, match="ignores the global scales"):
        models.load_model(str(path.parent), torch.device("cpu"))


def test_a_quantized_model_is_refused(packed, tmp_path):
    refuses("already quantized", packed, tmp_path, "fp8")


@pytest.mark.parametrize(
    ("family", "form", "overrides", "message"),
    [
        ("granitemoe", "nvfp4", {}, "'granitemoe' models in nvfp4; use --format fp8"),
        ("gpt_oss", "fp8", {}, "experts of 'gpt_oss' models"),
        ("qwen3_moe", "nvfp4", {"moe_intermediate_size": 24}, "width of 24.*use --format fp8"),
        ("qwen3_moe", "nvfp4", {"initializer_range": 1e-4}, r"cannot hold tensor '.*experts"),
        ("llama", "nvfp4", {"hidden_size": 24, "intermediate_size": 24}, "multiple of 16"),
        ("gpt2", "fp8", {}, "'gpt2' model has no linear layer"),
        ("llama", "fp8", {"vocab_size": 100}, "tokenizer is missing, or is another model's"),
    ],
)
def test_what_cannot_be_done_right_is_refused(tmp_path, family, form, overrides, message):
    refuses(message, saved(small_model(family, **overrides), tmp_path / "model"), tmp_path, form)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_named(tmp_path, value):
    model = small_model("mixtral")
    model.model.layers[1].mlp.experts.down_proj.data[3, 5, 7] = value
    refuses(r"damaged: tensor 'model.layers.1.mlp.experts", saved(model, tmp_path / "m"), tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_file_that_is_cut_short_or_missing_is_refused(original, tmp_path, name):
    file = shutil.copytree(original, tmp_path / "model") / name
    file.write_bytes(file.read_bytes()[:-100])
    refuses("cannot load model", file.parent, tmp_path)
    file.unlink()
    refuses(str(file.parent), file.parent, tmp_path)


def test_bad_text_is_refused(original, tmp_path):
    (blank := tmp_path / "blank").write_text(" \n")
    (binary := tmp_path / "binary").write_bytes(b"\xff\xfe\x00")
    (text := tmp_path / "text").write_text(TEXT)
    refuses("blank: has no text", original, tmp_path, text=blank)
    refuses("binary: not UTF-8", original, tmp_path, calibration=binary)
    refuses("absent: no such file", original, tmp_path, text=tmp_path / "absent")
    refuses("text: overlaps", original, tmp_path, text=text, calibration=text)
    refuses("for nvfp4 only", original, tmp_path, "fp8", calibration=text)


def test_text_as_windows_saves_it_gives_the_same_report(original, tmp_path):
    (text := tmp_path / "my text.txt").write_text(f"\ufeff{TEXT}\n\n", newline="\r\n")
    clean = quantized(original, "FP8_DYNAMIC", tmp_path / "clean")
    assert quantize(str(original), "fp8", tmp_path / "out", text) == clean


def test_a_full_disk_leaves_nothing(original, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.raises(EnvfarmError, match=r"cannot make .*out: No space left"):
        quantize(str(original), "fp8", tmp_path / "out")
    assert not list(tmp_path.iterdir())
