"""Small models of each family, which transformers builds and saves from the published configurations."""

import torch

from tests.pretrained.saved_tokenizers import save_tokenizer

# Only the sizes differ from those of t5-small, opus-mt-en-de, m2m100_418M and nllb-200-distilled-600M.
_BART = {
    "d_model": 32,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 40,
}
_BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "scale_embedding": True}
PUBLISHED = {
    "t5": {"d_model": 32, "d_kv": 12, "d_ff": 48, "num_heads": 3, "num_layers": 3, "num_decoder_layers": 2},
    "marian": _BART | {"activation_function": "swish", "max_position_embeddings": 512, "bos_token_id": 0},
    "m2m_100": _BART | {"activation_function": "relu", "max_position_embeddings": 1024, "bos_token_id": 0},
}
GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}  # as in flan-t5-small


def save_model(family, folder, pairs=None, **changes):
    """Save a model with noisy weights in `folder`, with its tokeniser and a model card. Returns the model."""
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    _, config = save_tokenizer(family, folder, pairs)
    config |= PUBLISHED[config["model_type"]] | changes
    if family == "marian-separate":
        # Both tables must reach the padding's id.
        config["vocab_size"] = max(config["vocab_size"], config["decoder_vocab_size"])
        config["share_encoder_decoder_embeddings"] = False
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(**config)).eval()
    if changes.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
    for name, tensor in model.state_dict().items():
        if "embed_positions" not in name:
            tensor += 0.05 * torch.randn_like(tensor)
    if family.startswith("marian"):  # OPUS-MT never writes its padding, which is also its start symbol.
        model.generation_config.bad_words_ids = [[config["pad_token_id"]]]
    model.save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: cc-by-4.0\n---\n# A model\n")
    return model
