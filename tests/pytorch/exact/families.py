"""Train small models of Transformers in exact mode: `python -m tests.pytorch.exact.families DEVICE THREADS`.

It prints each family's digest as JSON.
"""

import hashlib
import json
import sys

import torch
import transformers

from mesh.torch import exact

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
WORDS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PAIRED = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
PAIRED |= {"d_model": 32, "dropout": 0.1, "attention_dropout": 0.1, "decoder_start_token_id": 1}

#: The class, its settings, and the keys of its batch.
FAMILIES = {
    "GPT-2": ("GPT2LMHeadModel", WORDS | {"n_embd": 32, "n_layer": 2, "n_head": 4}, "text tokens"),
    "BERT": ("BertForSequenceClassification", WORDS | SIZES, "text classes"),
    "Llama": (
        "LlamaForCausalLM",
        WORDS | SIZES | {"num_key_value_heads": 2, "attention_dropout": 0.1},
        "text tokens",
    ),
    "T5": (
        "T5ForConditionalGeneration",
        WORDS
        | {
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 48,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
        "text tokens",
    ),
    "ViT": (
        "ViTForImageClassification",
        SIZES | {"image_size": 32, "patch_size": 8, "hidden_dropout_prob": 0.1},
        "images classes",
    ),
    "ResNet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
        "images classes",
    ),
    "Whisper": (
        "WhisperForConditionalGeneration",
        WORDS | PAIRED | {"num_mel_bins": 8, "max_source_positions": 20, "begin_suppress_tokens": None},
        "sound tokens",
    ),
    "RoBERTa": ("RobertaForMaskedLM", WORDS | SIZES, "text tokens"),
    "DeBERTa-v2": (
        "DebertaV2ForSequenceClassification",
        WORDS
        | SIZES
        | {
            "relative_attention": True,
            "position_buckets": 16,
            "pos_att_type": ["p2c", "c2p"],
            "pooler_hidden_size": 32,
        },
        "text classes",
    ),
    "BART": ("BartForConditionalGeneration", WORDS | PAIRED, "text tokens"),
    "Mixtral": (
        "MixtralForCausalLM",
        WORDS
        | SIZES
        | {
            "num_key_value_heads": 2,
            "num_local_experts": 4,
            "output_router_logits": True,
            "sliding_window": 50,
        },
        "text tokens",
    ),
    "Gemma 2": (
        "Gemma2ForCausalLM",
        WORDS | SIZES | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 50},
        "text tokens",
    ),
    "Mamba": (
        "MambaForCausalLM",
        WORDS | {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 1},
        "text tokens",
    ),
    "ConvNeXt": (
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "drop_path_rate": 0.1},
        "images classes",
    ),
    "Swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
        "images classes",
    ),
    "SegFormer": (
        "SegformerForSemanticSegmentation",
        {
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "sr_ratios": [2, 1],
            "hidden_sizes": [8, 16],
            "patch_sizes": [7, 3],
            "strides": [4, 2],
            "num_attention_heads": [1, 2],
            "mlp_ratios": [2, 2],
            "decoder_hidden_size": 16,
        },
        "images masks",
    ),
    "Wav2Vec2": (
        "Wav2Vec2ForSequenceClassification",
        SIZES
        | {
            "conv_dim": [8, 8],
            "conv_stride": [5, 2],
            "conv_kernel": [10, 3],
            "num_conv_pos_embeddings": 16,
            "num_conv_pos_embedding_groups": 2,
            "classifier_proj_size": 8,
        },
        "waves classes",
    ),
}
FIXED16 = "GPT-2", "BERT", "Llama", "T5", "ViT", "ResNet"


def batch_of(keys):
    """Padded, and with more tokens than one block of attention has."""
    ids, mask = torch.randint(3, 99, (4, 140)), torch.arange(140) < torch.tensor([[140], [7], [131], [60]])
    parts = {
        "text": {"input_ids": ids * mask, "attention_mask": mask.long()},
        "images": {"pixel_values": torch.randn(4, 3, 32, 32)},
        "sound": {"input_features": torch.randn(4, 8, 40)},
        "waves": {"input_values": torch.randn(4, 400)},
        "tokens": {"labels": ids.masked_fill(~mask, -100)},
        "classes": {"labels": torch.tensor([0, 1, 1, 0])},
        "masks": {"labels": torch.randint(2, (4, 32, 32))},
    }
    return {name: value for key in keys.split() for name, value in parts[key].items()}


def build(family):
    kind = getattr(transformers, family[0])
    return kind(kind.config_class(**family[1]))


def train(family, device="cpu", steps=3, precision="fp32"):
    """Return the digest of the model's state, and the losses."""
    with exact(seed=1, precision=precision):
        model, losses = build(family).to(device).train(), []
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        batch = {name: value.to(device) for name, value in batch_of(family[2]).items()}
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := model(**batch).loss).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
    return digest_of(model), losses


def digests(device="cpu"):
    plain = {name: train(family, device)[0] for name, family in FAMILIES.items()}
    return plain | {
        f"fixed16 {name}": train(FAMILIES[name], device, precision="fixed16")[0] for name in FIXED16
    }


def digest_of(model):
    state = b"".join(value.cpu().numpy().tobytes() for _, value in sorted(model.state_dict().items()))
    return hashlib.sha256(state).hexdigest()[:16]


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    print(json.dumps(digests(sys.argv[1])))
