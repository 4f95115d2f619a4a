"""The converter, the cache and the choice of a file, with no server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from haltwise.budgets.errors import UsageError
from haltwise.providers.local.spec import WeightsSource
from tests.providers.local_models import HEADS, HIDDEN, WIDTH, write_model

WHY = "needs the local extra"
np = pytest.importorskip("numpy", reason=WHY)
gguf = pytest.importorskip("gguf", reason=WHY)
hub = pytest.importorskip("haltwise.providers.local.hub", reason=WHY)
cache = pytest.importorskip("haltwise.providers.local.cache", reason=WHY)
convert = pytest.importorskip("haltwise.providers.local.convert", reason=WHY)


def quiet(*_):
    pass


def converted(folder):
    convert.convert(folder, folder / "out.gguf", "tiny", quiet)
    reader = gguf.GGUFReader(folder / "out.gguf")
    fields = {name: field.contents() for name, field in reader.fields.items()}
    return fields, {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=0.005)  # Half a step of Q8_0.


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_weights_survive_conversion_and_the_fused_matrix_is_split(tmp_path, dtype):
    weights = write_model(tmp_path, dtype)
    _, tensors = converted(tmp_path)
    fused = weights["model.layers.0.shared_mlp.input_linear.weight"]
    assert len(tensors) == len(weights) + 1
    assert_close(tensors["blk.0.ffn_gate.weight"], fused[:HIDDEN])
    assert_close(tensors["blk.0.ffn_up.weight"], fused[HIDDEN:])
    assert_close(tensors["token_embd.weight"], weights["model.embed_tokens.weight"])
    assert_close(tensors["blk.0.attn_v.weight"], weights["model.layers.0.self_attn.v_proj.weight"])
    assert (tensors["output_norm.weight"] == weights["model.norm.weight"]).all()


@pytest.mark.parametrize("part", "qk")
def test_the_halves_of_each_rotary_head_are_interleaved(tmp_path, part):
    original = write_model(tmp_path)[f"model.layers.0.self_attn.{part}_proj.weight"]
    size = WIDTH // HEADS
    order = [
        start + pair + half
        for start in range(0, len(original), size)
        for pair in range(size // 2)
        for half in (0, size // 2)
    ]
    assert_close(converted(tmp_path)[1][f"blk.0.attn_{part}.weight"], original[order])


def test_granite_keeps_its_multipliers_and_its_tool_tokens_stay_visible(tmp_path):
    write_model(tmp_path)
    fields, _ = converted(tmp_path)
    scales = ["attention.scale", "embedding_scale", "residual_scale", "logit_scale"]
    assert [fields[f"granite.{name}"] for name in scales] == [0.125, 12, 0.25, 4]
    kind = gguf.TokenType
    assert fields["tokenizer.ggml.token_type"][256:] == [
        kind.NORMAL,
        kind.CONTROL,
        kind.USER_DEFINED,
        kind.UNUSED,
    ]
    assert fields["tokenizer.ggml.merges"] == ["a b"]
    assert fields["tokenizer.ggml.eos_token_id"] == 257
    assert fields["tokenizer.ggml.add_bos_token"] is False
    assert "messages" in fields["tokenizer.chat_template"]


def test_llama_converts_with_either_way_of_writing_its_rotary_base(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 77}
    weights = write_model(tmp_path, model_type="llama", rope_parameters=rope)
    fields, tensors = converted(tmp_path)
    assert fields["llama.rope.freq_base"] == 77
    assert_close(tensors["blk.0.ffn_up.weight"], weights["model.layers.0.mlp.up_proj.weight"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "bert"}, "architecture is 'bert'"),
        ({"num_local_experts": 8}, "experts"),
        ({"layer_types": ["mamba", "attention"]}, "mamba"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "scaled positions"),
        ({"position_embedding_type": "nope"}, "no rotary"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"dtype": "I32"}, "stored as 'I32'"),
        ({"edit": lambda w: w.update(odd=w["model.norm.weight"])}, "unknown tensor, 'odd'"),
    ],
)
def test_a_model_that_would_convert_wrongly_is_refused(tmp_path, change, cause):
    write_model(tmp_path, **change)
    with pytest.raises(UsageError, match=f"Cannot convert tiny: .*{cause}.*Use a GGUF"):
        converted(tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("config.json", None, "no config.json"),
        ("model.safetensors", None, "no model.safetensors"),
        ("model.safetensors", lambda data: data[:-100], "file size"),
        ("config.json", lambda data: data.replace(b"vocab_size", b"x"), "lack 'vocab_size'"),
        ("tokenizer.json", lambda data: data.replace(b"Digits", b"Other"), "tokenizer"),
    ],
)
def test_a_broken_folder_is_refused_with_its_cause(tmp_path, name, damage, cause):
    write_model(tmp_path)
    file = tmp_path / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    with pytest.raises(UsageError, match=cause):
        converted(tmp_path)


class Builder:
    def __init__(self, root):
        self.root, self.builds = root, 0

    def build(self, folder):
        assert not list(folder.iterdir())
        self.builds += 1
        (folder / "model.gguf").write_bytes(b"weights")

    def get(self, stamp="1", build=None, report=quiet):
        return cache.cached(self.root, "../a/b", stamp, build or self.build, report)


def test_a_cached_model_is_built_once_and_again_for_a_new_stamp(tmp_path):
    builder = Builder(tmp_path)
    assert builder.get() == builder.get()
    assert builder.get().parent.parent == tmp_path
    assert builder.builds == 1
    builder.get("2")
    assert builder.builds == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda model: model.write_bytes(b"weigh"),
        lambda model: model.write_bytes(b"weighTs"),
        lambda model: model.unlink(),
        lambda model: model.with_name("manifest.json").unlink(),
        lambda model: model.with_name("manifest.json").write_text(json.dumps([])),
    ],
)
def test_a_damaged_entry_is_built_again(tmp_path, damage):
    builder = Builder(tmp_path)
    damage(builder.get())
    assert builder.get().read_bytes() == b"weights"
    assert builder.builds == 2


def test_a_failed_build_leaves_nothing_behind(tmp_path):
    builder = Builder(tmp_path)

    def fail(folder):
        builder.build(folder)
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        builder.get(build=fail)
    assert not list(tmp_path.rglob("*.gguf"))


def test_a_second_builder_waits_for_the_first_and_uses_its_work(tmp_path):
    builder = Builder(tmp_path)
    building, waiting = threading.Event(), threading.Event()

    def slow(folder):
        builder.build(folder)
        building.set()
        assert waiting.wait(30)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(builder.get, build=slow)
        building.wait()
        assert builder.get(report=lambda *_: waiting.set()) == first.result()
    assert builder.builds == 1


PARTS = ["big/m-F16-00001-of-00002.gguf", "big/m-F16-00002-of-00002.gguf"]
FILES = ["README.md", "m-Q6_K.gguf", "m-Q6_K_L.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf", *PARTS]


@pytest.mark.parametrize(
    ("pick", "chosen"),
    [
        ("m-Q8_0.gguf", ["m-Q8_0.gguf"]),
        ("q8", ["m-Q8_0.gguf"]),
        ("Q6_K", ["m-Q6_K.gguf"]),
        ("*_L.gguf", ["m-Q6_K_L.gguf"]),
        ("F16", PARTS),
        (PARTS[0], PARTS),
    ],
)
def test_a_file_is_picked_by_name_part_or_glob(pick, chosen):
    assert hub.choose_gguf(WeightsSource("a/b", file=pick), FILES) == chosen


@pytest.mark.parametrize(
    ("pick", "cause"), [(None, "4 GGUF models"), ("Q6", "2 GGUF models"), ("Q2", "no GGUF model")]
)
def test_an_unclear_pick_lists_the_choices(pick, cause):
    with pytest.raises(UsageError, match=f"{cause}.*file=.*'m-Q6_K.gguf'"):
        hub.choose_gguf(WeightsSource("a/b", file=pick), FILES)
