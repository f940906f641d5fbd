"""Converts a small Llama-style model with bf16 weights to the Q8_0 GGUF that llama.cpp serves.

usage: to_gguf.py MODEL_NAME OUT.gguf
"""

import json
import sys
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

name, out = sys.argv[1:]
config, tokenizer, tokenizer_config = (
    json.loads(Path(hf_hub_download(name, f"{file}.json")).read_bytes())
    for file in ("config", "tokenizer", "tokenizer_config")
)
heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
Q8 = gguf.GGMLQuantizationType.Q8_0

writer = gguf.GGUFWriter(out, "llama")
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(heads)
writer.add_head_count_kv(kv_heads)
writer.add_rope_freq_base(float(config["rope_theta"]))
writer.add_rope_dimension_count(config["hidden_size"] // heads)
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)

vocabulary = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
kinds = [
    gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL
    for n in range(len(vocabulary))
]
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(vocabulary)
writer.add_token_types(kinds)
writer.add_token_merges(
    [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
)
writer.add_bos_token_id(config["bos_token_id"])
writer.add_eos_token_id(config["eos_token_id"])
writer.add_add_bos_token(False)
writer.add_chat_template(tokenizer_config["chat_template"])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for key, tensor in load_file(hf_hub_download(name, "model.safetensors")).items():
    weights = tensor.float().numpy()
    if groups := heads if "q_proj" in key else kv_heads if "k_proj" in key else 0:
        # llama.cpp interleaves the rotary pairs.
        weights = (
            weights.reshape(groups, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        )
    renamed = names.get_name(key, try_suffixes=(".weight",))
    if weights.ndim == 1:
        writer.add_tensor(renamed, weights)
    else:
        writer.add_tensor(renamed, gguf.quantize(weights, Q8), raw_dtype=Q8)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
