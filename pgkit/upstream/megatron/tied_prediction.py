"""Multi-token prediction with a tied embedding, on the last stage of a pipeline.

tests/hf/test_prediction_layers.py fails when Megatron leaves the spare weight out itself.
"""

from pgkit.upstream.megatron.language_models import LanguageModel
from pgkit.upstream.patches import Scope, editing


@editing("glue", Scope.OBJECT)
def drop_spare_output_weight(model: LanguageModel) -> None:
    """Removes the output layer's weight on a last stage that takes its logits from the prediction
    layers' copy of a tied embedding. Nothing uses it, and `sharded_state_dict` fails on it."""
    predicts = getattr(model, "mtp_process", False)
    if model.share_embeddings_and_output_weights and model.post_process and predicts:
        model.output_layer.weight = None
