"""The end of one forward pass: from the last stage's hidden states to values for its tokens."""

import contextlib

import attrs
import torch
from torch import Tensor

from pgkit.collections import ProcessGroupCollection
from pgkit.protocols import Chunk
from pgkit.training.batch import ForwardPass
from pgkit.training.options import StepOptions
from pgkit.training.scores import scores_of_hidden, scores_of_logits
from pgkit.upstream.megatron import output_layer
from pgkit.upstream.megatron.wrappers import unwrap
from pgkit.upstream.torch.copies import to_device


@attrs.define
class Head:
    """Scores are [rows, slots, 2]: each label's log-probability, and the entropy.

    Attributes:
        prediction_sums: Of this rank's losses in each layer of multi-token prediction, once run.
    """

    chunk: Chunk
    item: ForwardPass
    options: StepOptions
    groups: ProcessGroupCollection
    prediction_sums: Tensor | None = None
    _is_plain: bool = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._is_plain = output_layer.has_plain_logits(self.chunk)

    @property
    def model(self) -> Chunk:
        return unwrap(self.chunk)

    def attached(self) -> contextlib.AbstractContextManager[object]:
        finishes = self._is_plain and not self.options.output_fn
        return output_layer.ending_in(self.model, self._main if finishes else None, self._predict)

    @property
    def model_scores_labels(self) -> bool:
        """A model with an ending of its own is given the labels, unless that loss will not do."""
        microbatch, options = self.item.microbatch, self.options
        heated = microbatch is not None and microbatch.temperature is not None
        return not (self._is_plain or options.output_fn or options.entropy or heated)

    def values(self, output: Tensor) -> Tensor:
        """From the model's output, with no `output_fn`. The entropy is left out unless wanted."""
        if self.model_scores_labels:
            return -output
        if not self._is_plain:
            labels, scales = (
                to_device(x, output.device) for x in (self.item.scored("labels"), self._scales())
            )
            output = scores_of_logits(output, labels, scales, self._words, self.groups.tp)
        return output if self.options.entropy else output[..., 0]

    @property
    def _words(self) -> int:
        size = getattr(self.model, "vocab_size", torch.iinfo(torch.int64).max)
        return int(getattr(size, "unpadded", size))

    def _scales(self) -> Tensor:
        microbatch, placement = self.item.microbatch, self.item.placement.outputs
        if microbatch is None or microbatch.temperature is None:
            return torch.ones(placement.index.shape, dtype=torch.float32)
        return 1 / placement.pick(microbatch.temperature, 1)

    def _main(self, hidden: Tensor) -> Tensor:
        labels, wanted = self.item.scored("labels"), self.item.scored("has_label")
        return self._scores(hidden, labels, wanted, self._scales(), entropy=self.options.entropy)

    def _predict(self, outputs: list[Tensor]) -> None:
        if not torch.is_grad_enabled():
            return
        detached = bool(getattr(self.model.config, "mtp_detach_heads", False))
        losses = []
        for hidden, (labels, weights) in zip(outputs, self.item.predictions, strict=True):
            scores = self._scores(
                hidden, labels, weights > 0, torch.ones_like(weights), detached=detached
            )
            losses.append(-(scores[..., 0] * to_device(weights, scores.device)).sum())
        self.prediction_sums = torch.stack(losses)

    def _scores(
        self,
        hidden: Tensor,
        labels: Tensor,
        wanted: Tensor,
        scales: Tensor,
        *,
        entropy: bool = False,
        detached: bool = False,
    ) -> Tensor:
        device, tp = hidden.device, self.groups.tp
        if not self._is_plain:
            logits = output_layer.logits_of(self.model, hidden, detached=detached)
            labels, scales = to_device(labels, device), to_device(scales, device)
            return scores_of_logits(logits, labels, scales, self._words, tp)
        # Chosen on the host, where the masks are, so that it need not wait for a GPU.
        index = wanted.T.flatten().nonzero().flatten()
        scales = scales * output_layer.logit_scale(self.model)
        targets = [to_device(each.T.flatten()[index], device) for each in (labels, scales)]
        index = to_device(index, device)

        def head(whole: Tensor, weight: Tensor) -> Tensor:
            tokens = whole.flatten(0, 1)
            chosen = tokens if len(index) == len(tokens) else tokens.index_select(0, index)
            scores = scores_of_hidden(
                chosen, weight, targets[0], targets[1], self._words, tp, entropy=entropy
            )
            spread = scores.new_zeros(len(tokens), 2).index_copy(0, index, scores)
            return spread.view(*whole.shape[:2], 2).transpose(0, 1).contiguous()

        return output_layer.in_place_of_logits(self.model, hidden, head, detached=detached)
