"""llama.cpp as a peer: a Llama folder as GGUF files, and a model that runs on token ids.

``pip install llama-cpp-python gguf`` builds it for this CPU, which takes about ten minutes.
"""

import ctypes
import json
from pathlib import Path

import llama_cpp
import numpy as np

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def write_float16(config_file, weights, path):
    """Write a state dict of float32 arrays. It has no vocabulary, which spares the peer's load."""
    import gguf

    config = json.loads(Path(config_file).read_text())
    width, heads = config["hidden_size"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(width // heads)
    for name, w in weights.items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns neighbouring channels.
            w = w.reshape(-1, 2, width // heads // 2, width).swapaxes(1, 2).reshape(w.shape)
        for ours, theirs in _NAMES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor(name, w.astype(np.float16) if w.ndim == 2 else w)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@llama_cpp.llama_log_callback
def _say_nothing(level, text, data):
    pass


llama_cpp.llama_log_set(_say_nothing, ctypes.c_void_p())


def quantize(source, target, kind):
    """``kind`` is a name such as ``"Q8_0"``."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not write {target}")


class Peer:
    """A model and its cache, through the C interface, so that no Python slows it."""

    def __init__(self, path, length, threads, flash_attention=True):
        defaults = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(Path(path)), defaults)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = length
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(vocabulary)

    def read(self, ids, start, every_position=False):
        """Read ``ids`` after the first ``start`` tokens of the cache, and return rows of logits."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, start, -1)
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        batch = llama_cpp.llama_batch_get_one(tokens, len(ids))
        rows = len(ids) if every_position else 1
        if every_position:
            batch.logits = (ctypes.c_int8 * rows)(*[1] * rows)
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not read the tokens")
        logits = llama_cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (rows, self._vocab_size))

    def write(self, token, start, count):
        """Return ``count`` greedy tokens after ``token``, which follows ``start`` in the cache."""
        tokens = [token]
        for i in range(count):
            tokens.append(int(self.read(tokens[-1:], start + i).argmax()))
        return tokens[1:]

    def __del__(self):
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)
