"""BERT with NEZHA's relative positions (Wei et al. 2019) in place of absolute ones, learned as in MindSpore's recipe.

With r = clip(j - i, -c, c) + c and a table R for each layer, shared by its heads:
score[i, j] = q[i] . (k[j] + R[r]) / sqrt(d), and output[i] = sum over j of p[i, j] (v[j] + R[r]).

This file needs torch and transformers alone.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bert import modeling_bert as bert


class NezhaConfig(BertConfig):
    model_type = "nezha_learned"
    max_relative_position = 16


class NezhaSelfAttention(bert.BertSelfAttention):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.config = config
        self.relative = nn.Embedding(2 * config.max_relative_position + 1, self.attention_head_size)

    def forward(self, hidden: Tensor, attention_mask: Tensor | None = None, **others: Any) -> tuple[Tensor, Any]:
        q, k, v = (
            layer(hidden).unflatten(-1, (self.num_attention_heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        table, scale = self.relative.weight, self.attention_head_size**-0.5
        if (name := self.config._attn_implementation) != "eager":  # One that a trainer has registered.
            others |= {"scaling": scale, "dropout": self.dropout.p * self.training, "relative": table}
            output, weights = ALL_ATTENTION_FUNCTIONS[name](self, q, k, v, attention_mask, **others)
            return output.flatten(2), weights
        places, most = torch.arange(hidden.shape[1], device=hidden.device), len(table) // 2
        relative = table[(places - places[:, None]).clamp(-most, most) + most]  # [queries, keys, head size]
        scores = (q @ k.mT + torch.einsum("bhid,ijd->bhij", q, relative)) * scale
        weights = self.dropout((scores if attention_mask is None else scores + attention_mask).softmax(-1))
        output = weights @ v + torch.einsum("bhij,ijd->bhid", weights, relative)
        return output.transpose(1, 2).flatten(2), weights


class _NoPositions(nn.Module):
    def forward(self, _positions: Tensor) -> int:
        return 0


class _Relative:
    """Makes any of BERT's classes NEZHA's."""

    config_class = NezhaConfig
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = False

    def __init__(self: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(config, *arguments, **keywords)  # type: ignore[call-arg]
        self.base_model.embeddings.position_embeddings = _NoPositions()
        for layer in self.base_model.encoder.layer:
            layer.attention.self = NezhaSelfAttention(config)
        self.post_init()


class NezhaModel(_Relative, bert.BertModel):
    config_class = NezhaConfig


class NezhaForMaskedLM(_Relative, bert.BertForMaskedLM):
    config_class = NezhaConfig


class NezhaForPreTraining(_Relative, bert.BertForPreTraining):
    config_class = NezhaConfig


class NezhaForSequenceClassification(_Relative, bert.BertForSequenceClassification):
    config_class = NezhaConfig


class NezhaForTokenClassification(_Relative, bert.BertForTokenClassification):
    config_class = NezhaConfig


class NezhaForQuestionAnswering(_Relative, bert.BertForQuestionAnswering):
    config_class = NezhaConfig
