"""The models that are raced. Each is built from its config, with random weights."""

from dataclasses import dataclass, field, replace

_SMOL = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "initializer_range": 1 / 24,
    "tie_word_embeddings": True,
}
_SMALL_BERT = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 8}
_LLAMA_3 = {
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000,
}
# Qwen3.5-0.8B at half its width and with a third of its layers, of which three in four are recurrent.
_HYBRID = {
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}
_TINY_LAYERS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
_TINY = {
    "causal": _TINY_LAYERS | {"num_key_value_heads": 2},
    "masked": _TINY_LAYERS,
    "translation": {
        "d_model": 64,
        "encoder_ffn_dim": 128,
        "decoder_ffn_dim": 128,
        "encoder_layers": 1,
        "decoder_layers": 1,
    },
}
_TINY_BY_TYPE = {
    "qwen3_5_text": _TINY_LAYERS | {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 1},
    "t5": {"d_model": 64, "d_ff": 128, "d_kv": 8, "num_layers": 1},
}
_FAMILIES = {"preference": "causal", "reward": "causal", "distillation": "causal", "classification": "masked"}


@dataclass(frozen=True)
class Architecture:
    title: str
    task: str
    sizes: dict = field(default_factory=dict)  # Over the defaults of Llama, BERT or transformer-base, by the task,
    model_type: str | None = None  # or over those of this type.

    @property
    def family(self) -> str:
        """The task that such a model is pretrained on."""
        return _FAMILIES.get(self.task, self.task)

    def for_task(self, task: str, **settings) -> "Architecture":
        return replace(self, task=task, sizes=self.sizes | settings)

    def tiny(self, vocab_size: int | None = None) -> "Architecture":
        """Return one narrow layer of the same kind."""
        sizes = self.sizes | (_TINY_BY_TYPE[self.model_type] if self.model_type else _TINY[self.family])
        if vocab_size:
            sizes["vocab_size"] = vocab_size
        if vocab_size and self.task == "translation":
            sizes |= {"decoder_vocab_size": vocab_size, "pad_token_id": vocab_size - 1}
            sizes["decoder_start_token_id"] = sizes["pad_token_id"]
        return replace(self, title=f"A tiny stand-in for {self.title}", sizes=sizes)

    def config(self):
        import transformers

        from padless.models.source import PRESETS

        if self.model_type:
            return transformers.AutoConfig.for_model(self.model_type, **self.sizes)
        if self.task == "translation":
            return transformers.AutoConfig.from_pretrained(PRESETS["transformer-base"], **self.sizes)
        if self.family == "masked":
            return transformers.BertConfig(**self.sizes)
        return transformers.LlamaConfig(**self.sizes)

    def model(self, device: str, dtype: str = "float32", seed: int = 0):
        """Return the stock model, with the same weights in every process. They are drawn on the device."""
        import torch
        import transformers

        auto_classes = {
            "causal": transformers.AutoModelForCausalLM,
            "masked": transformers.AutoModelForMaskedLM,
            "translation": transformers.AutoModelForSeq2SeqLM,
            "reward": transformers.AutoModelForSequenceClassification,
            "classification": transformers.AutoModelForSequenceClassification,
        }
        auto_class = auto_classes.get(self.task, auto_classes[self.family])
        torch.manual_seed(seed)
        with torch.device(device):
            return auto_class.from_config(self.config(), dtype=getattr(torch, dtype))


SMOL = Architecture("SmolLM2-135M", "causal", _SMOL)
SMOL_8_LAYERS = Architecture("SmolLM2-135M cut to 8 layers", "causal", _SMOL | {"num_hidden_layers": 8})
LLAMA_1B = Architecture(
    "Llama 3.2 1B",
    "causal",
    _LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
)
LLAMA_8B = Architecture(
    "Llama 3 8B", "causal", _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
)
HYBRID = Architecture("A hybrid of Qwen3.5's shape with 8 layers", "causal", _HYBRID, "qwen3_5_text")
T5_SMALL = Architecture("t5-small", "translation", {"decoder_start_token_id": 0}, "t5")
SMALL_BERT = Architecture("BERT with 4 layers of width 512", "masked", _SMALL_BERT)
BERT_BASE = Architecture("BERT-base", "masked")
TRANSFORMER_BASE = Architecture("transformer-base", "translation")
