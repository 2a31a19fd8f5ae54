"""The kinds of model. A kind knows how to load and call such a model, and how to probe it, whatever the task."""

from collections.abc import Collection

from transformers import PreTrainedModel

from padless.models.kinds.base import ModelKind
from padless.models.kinds.classifiers import (
    DecoderWithSequenceHead,
    DecoderWithTokenHead,
    EncoderWithSequenceHead,
    EncoderWithTokenHead,
)
from padless.models.kinds.decoder import Decoder
from padless.models.kinds.encoder import Encoder
from padless.models.kinds.encoder_decoder import EncoderDecoder

__all__ = [
    "ALL_KINDS",
    "DECODER",
    "ENCODER",
    "ENCODER_DECODER",
    "SEQUENCE_CLASSIFIERS",
    "TOKEN_CLASSIFIERS",
    "ModelKind",
    "kind_of",
    "kinds_with_head",
]

DECODER = Decoder()
ENCODER = Encoder()
ENCODER_DECODER = EncoderDecoder()
# For a config that suits two, as BERT's does, the likelier comes first.
ALL_KINDS: tuple[ModelKind, ...] = (ENCODER_DECODER, ENCODER, DECODER)
SEQUENCE_CLASSIFIERS = (EncoderWithSequenceHead(), DecoderWithSequenceHead())
TOKEN_CLASSIFIERS = (EncoderWithTokenHead(), DecoderWithTokenHead())


def kinds_with_head(class_names: Collection[str]) -> tuple[ModelKind, ...]:
    """Return the kinds that have the head of these transformers classes. Any but a classifier's is the vocabulary's."""
    for kinds in (SEQUENCE_CLASSIFIERS, TOKEN_CLASSIFIERS):
        if any(map(kinds[0].is_its_class, class_names)):
            return kinds
    return ALL_KINDS


def kind_of(model: PreTrainedModel) -> ModelKind:
    """Return the kind of a model that has been loaded, by its class."""
    if model.config.is_encoder_decoder:
        return ENCODER_DECODER
    class_names = [parent.__name__ for parent in type(model).__mro__]
    kinds = kinds_with_head(class_names)
    if kinds is not ALL_KINDS:
        return next((kind for kind in kinds if kind.auto_class(model.config)), kinds[-1])
    is_encoder = any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in class_names)
    return ENCODER if is_encoder else DECODER
