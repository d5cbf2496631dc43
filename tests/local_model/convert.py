"""Convert SmolLM2 from safetensors to the 8-bit GGUF file that llama.cpp reads.

llama.cpp's own converter needs PyTorch, which is several times the size of the model.
"""

import json

import gguf
import numpy as np

SOURCE_FILES = ("config.json", "tokenizer.json", "model.safetensors")
Q8 = gguf.GGMLQuantizationType.Q8_0


def convert_to_gguf(source_directory, target):
    """Write the model whose SOURCE_FILES are in `source_directory` to the file `target`."""
    config = json.loads((source_directory / "config.json").read_bytes())
    tokenizer = json.loads((source_directory / "tokenizer.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    _add_architecture(writer, config)
    _add_tokenizer(writer, config, tokenizer)
    _add_tensors(writer, config, _read_safetensors(source_directory / "model.safetensors"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_architecture(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_tokenizer(writer, config, tokenizer):
    token_ids = tokenizer["model"]["vocab"]
    tokens = sorted(token_ids, key=token_ids.get)
    special_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if token in special_tokens else gguf.TokenType.NORMAL
            for token in tokens
        ]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _add_tensors(writer, config, tensors):
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in tensors:
        if name.endswith("q_proj.weight"):
            tensor = _interleave_rotary_halves(tensor, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            tensor = _interleave_rotary_halves(tensor, config["num_key_value_heads"])
        gguf_name = name_map.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 2:
            writer.add_tensor(gguf_name, gguf.quantize(tensor, Q8), raw_dtype=Q8)
        else:
            writer.add_tensor(gguf_name, tensor)


def _interleave_rotary_halves(matrix, head_count):
    """Reorder rows: the source pairs row i of a head with i + half, llama.cpp with i + 1."""
    return matrix.reshape(head_count, 2, -1, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def _read_safetensors(path):
    """Yield each tensor's name and float32 values. The source is bfloat16, which numpy lacks."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            file.seek(data_start + start)
            upper_halves = np.frombuffer(file.read(end - start), "<u2")
            yield name, (upper_halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])
