"""A tiny model with random weights, and a stand-in for the hub that serves files on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest

needs_extra = pytest.mark.skipif(
    not all(map(find_spec, ["gguf", "huggingface_hub", "xllamacpp"])),
    reason="needs the local extra",
)

WIDTH, HIDDEN, HEADS, VOCABULARY = 64, 96, 4, 260
CONFIG = {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"],
    "num_hidden_layers": 1,
    "hidden_size": WIDTH,
    "shared_intermediate_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.25,
    "logits_scaling": 4,
    "eos_token_id": 257,
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_model(folder, dtype="BF16", edit=None, **config):
    """Write a safetensors model that answers any prompt with endless ASCII. Returns its weights."""
    import numpy as np
    from gguf.vocab import bytes_to_unicode

    config = {**CONFIG, **config}
    fused = config["model_type"] == "granitemoehybrid"
    layer = {
        "input_layernorm": [WIDTH],
        "post_attention_layernorm": [WIDTH],
        "self_attn.q_proj": [WIDTH, WIDTH],
        "self_attn.k_proj": [WIDTH // 2, WIDTH],
        "self_attn.v_proj": [WIDTH // 2, WIDTH],
        "self_attn.o_proj": [WIDTH, WIDTH],
        "shared_mlp.output_linear" if fused else "mlp.down_proj": [WIDTH, HIDDEN],
    }
    if fused:
        layer["shared_mlp.input_linear"] = [2 * HIDDEN, WIDTH]
    else:
        layer["mlp.gate_proj"] = layer["mlp.up_proj"] = [HIDDEN, WIDTH]
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": [VOCABULARY, WIDTH], "model.norm": [WIDTH]}
    shapes["lm_head"] = [VOCABULARY, WIDTH]
    random = np.random.default_rng(0)
    # Multiples of 1/64 below 1 are exact in every type that is written.
    weights = {
        f"{name}.weight": (random.integers(-63, 64, shape) / 64).astype(np.float32)
        for name, shape in shapes.items()
    }
    weights["lm_head.weight"][: ord("a")] = weights["lm_head.weight"][ord("z") + 1 :] = 0
    if edit:
        edit(weights)

    header, data = {}, b""
    for name, array in weights.items():
        stored = {
            "BF16": (array.view(np.uint32) >> 16).astype(np.uint16),
            "F16": array.astype(np.float16),
        }.get(dtype, array)
        span = [len(data), len(data) + stored.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        data += stored.tobytes()
    head = json.dumps(header).encode()
    tokenizer = {
        "model": {
            "type": "BPE",
            "vocab": {text: byte for byte, text in bytes_to_unicode().items()} | {"ab": 256},
            "merges": [["a", "b"]],
        },
        "added_tokens": [
            {"id": 257, "content": "<|end|>", "special": True},
            {"id": 258, "content": "<tool_call>", "special": False},
        ],
        "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
    }
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(len(head).to_bytes(8, "little") + head + data)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return weights


class Hub(ThreadingHTTPServer):
    """Every repository holds `files`. While `gate` is clear, large files stop half way."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.status = 200
        self.corrupt = 0
        self.requests = []
        self.downloads = []
        self.half_way, self.gate = threading.Event(), threading.Event()
        self.gate.set()

    def handle_error(self, request, client_address):
        """Tests hang up on purpose."""


def _is_large(name):
    return name.endswith((".gguf", ".safetensors"))


class _HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.status != 200:
            self.send_error(hub.status)
        elif "/tree/" in self.path:
            body = json.dumps([self._entry(*file) for file in hub.files.items()]).encode()
            self._head(body)
            self.wfile.write(body)
        elif "/resolve/" in self.path:
            self._file(self.path.split("/", 5)[5])
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def _file(self, name):
        hub, body = self.server, self.server.files[name]
        self._head(body)
        if self.command == "HEAD":
            return
        if _is_large(name):
            hub.downloads.append(name)
            if hub.corrupt:
                hub.corrupt -= 1
                body = body[:-1] + bytes([body[-1] ^ 1])
            self.wfile.write(body[: len(body) // 2])
            body = body[len(body) // 2 :]
            hub.half_way.set()
            hub.gate.wait()
        self.wfile.write(body)

    def _head(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "c" * 40)
        self.end_headers()

    def _entry(self, name, body):
        oid = hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()
        entry = {"type": "file", "path": name, "size": len(body), "oid": oid}
        if _is_large(name):
            digest = hashlib.sha256(body).hexdigest()
            entry["lfs"] = {"oid": digest, "size": len(body), "pointerSize": 130}
        return entry

    def log_message(self, *_):
        pass
