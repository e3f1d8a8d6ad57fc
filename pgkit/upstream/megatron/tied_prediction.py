"""Multi-token prediction with a tied embedding, on the last stage of a pipeline.

tests/hf/test_prediction_layers.py fails when Megatron leaves the spare weight out itself.
"""

from megatron.core.models.gpt import GPTModel


def drop_spare_output_weight(model: GPTModel) -> None:
    """Such a stage computes its logits from the prediction layers' copy of the embedding.

    Megatron gives its output layer a weight all the same, which nothing uses, and then fails an
    assertion in `sharded_state_dict` because that weight is there.
    """
    if model.share_embeddings_and_output_weights and model.post_process and model.mtp_process:
        model.output_layer.weight = None
