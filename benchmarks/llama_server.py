"""Convert a SmolLM2 model to float32 GGUF, and serve it with llama.cpp on loopback."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import transformers as tf


def write_gguf(model_name, path):
    """Write the weights, tokenizer and chat template of `model_name` to the file `path`."""
    model = tf.AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    tokenizer, config = tf.AutoTokenizer.from_pretrained(model_name), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    token_ids = range(config.vocab_size)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    token_types = dict.fromkeys(tokenizer.added_tokens_decoder, gguf.TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(token_ids))
    writer.add_token_types([token_types.get(i, gguf.TokenType.NORMAL) for i in token_ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates adjacent pairs; transformers pairs the two halves of a head.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(tensor_names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def run_server(path, *options):
    """Run `llama-server` on the GGUF file `path` with extra `options`, and yield its base URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", port, *options]
    with open(f"{path}.log", "w") as log:  # noqa: PTH123
        server = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        while server.poll() is None:
            with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.1)
        else:
            raise RuntimeError(f"llama-server did not start; see {path}.log")
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()
