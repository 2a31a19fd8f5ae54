"""The kinds of model. A kind knows how to load and call such a model, and how to probe it, whatever the task."""

from transformers import PreTrainedModel

from padless.models.kinds.base import ModelKind
from padless.models.kinds.decoder import Decoder
from padless.models.kinds.encoder import Encoder
from padless.models.kinds.encoder_decoder import EncoderDecoder

__all__ = ["ALL_KINDS", "DECODER", "ENCODER", "ENCODER_DECODER", "ModelKind", "kind_of"]

DECODER = Decoder()
ENCODER = Encoder()
ENCODER_DECODER = EncoderDecoder()
# For a config that suits two, as BERT's does, the likelier comes first.
ALL_KINDS: tuple[ModelKind, ...] = (ENCODER_DECODER, ENCODER, DECODER)


def kind_of(model: PreTrainedModel) -> ModelKind:
    """Return the kind of a model that has been loaded, by its class."""
    if model.config.is_encoder_decoder:
        return ENCODER_DECODER
    is_encoder = any(parent.__name__.endswith(("ForMaskedLM", "ForPreTraining")) for parent in type(model).__mro__)
    return ENCODER if is_encoder else DECODER
