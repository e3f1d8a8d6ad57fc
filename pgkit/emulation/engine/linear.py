"""`Linear`, `LayerNormLinear` and `GroupedLinear`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.init import normal_, ones_, zeros_

from pgkit.emulation.engine import exchanges
from pgkit.emulation.engine.base import (
    Device,
    Initializer,
    TransformerEngineBaseModule,
    WeightGradStore,
    placed,
    refuse,
)
from pgkit.emulation.engine.norms import normalized
from pgkit.emulation.engine.products import WeightProducts

_DEFAULT_DEVIATION = 0.023


class _Projection(TransformerEngineBaseModule):
    """One weight and one bias for each suffix of their names."""

    rng_tracker_name: str | None = None

    def _build(
        self,
        suffixes: Sequence[str],
        *,
        in_features: int,
        out_features: int,
        sequence_parallel: bool,
        fuse_wgrad_accumulation: bool,
        tp_group: ProcessGroup | None,
        tp_size: int,
        get_rng_state_tracker: Callable[[], Any] | None,
        init_method: Initializer | None,
        bias: bool,
        return_bias: bool,
        params_dtype: torch.dtype | None,
        parallel_mode: str | None,
        device: Device,
        ub_name: str | None,
        delay_wgrad_compute: bool,
        **others: Any,
    ) -> None:
        """Takes all of a constructor's arguments, which the three layers order differently."""
        self._join(tp_group, tp_size)
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        refuse(type(self).__name__, parameters_split=others.get("parameters_split"))
        if self.sequence_parallel:  # the library overlaps nothing otherwise
            overlaps = {name: value for name, value in others.items() if name.startswith("ub_")}
            refuse(f"{type(self).__name__} (tp_comm_overlap)", **overlaps)
        if parallel_mode not in ("column", "row", None):
            raise ValueError(f"parallel_mode={parallel_mode!r} is not 'column', 'row' or None.")
        self.parallel_mode, self.ub_name = parallel_mode, ub_name
        self.in_features = self._share(in_features) if parallel_mode == "row" else in_features
        self.out_features = self._share(out_features) if parallel_mode == "column" else out_features
        self.use_bias, self.return_bias = bias, return_bias
        self.apply_bias = bias and not return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.get_rng_state_tracker = get_rng_state_tracker
        self.wgrad_store = WeightGradStore(delay_wgrad_compute)
        self.weight_names = [f"weight{suffix}" for suffix in suffixes]
        self.bias_names = [f"bias{suffix}" for suffix in suffixes]
        self._init_method = init_method

        options: dict[str, Any] = {"device": placed(device), "dtype": params_dtype}
        shape = self.out_features, self.in_features
        for weight_name, bias_name in zip(self.weight_names, self.bias_names, strict=True):
            self._add_parameter(weight_name, shape, self._draw, **options)
            if bias:
                self._add_parameter(bias_name, shape[:1], zeros_, **options)
            else:
                setattr(self, bias_name, torch.empty(0, **options))
        self.reset_parameters(defer_init=str(device) == "meta")
        if delay_wgrad_compute:
            self._mark(self.weight_names + self.bias_names, skip_backward_post_hook=True)

    def _share(self, features: int) -> int:
        if features % self.tp_size:
            raise ValueError(f"{features} features cannot be split over {self.tp_size} ranks.")
        return features // self.tp_size

    def _draw(self, weight: Tensor) -> None:
        stream = [self.rng_tracker_name] if self.rng_tracker_name else []
        tracker = self.get_rng_state_tracker
        with tracker().fork(*stream) if tracker else contextlib.nullcontext():
            if self._init_method is None:
                normal_(weight, std=_DEFAULT_DEVIATION)
            else:
                self._init_method(weight)

    def _mark(self, names: Sequence[str], **marks: object) -> None:
        for name in names:
            if (parameter := self._parameters.get(name)) is not None:
                vars(parameter).update(marks)

    def reset_parameters(self, defer_init: bool = False) -> None:
        if not defer_init:
            self._initialize()
            self._mark_how_split()

    def _mark_how_split(self) -> None:
        """The library marks every weight as split, even with no `parallel_mode`."""
        split = {"tensor_model_parallel": True, "partition_stride": 1}
        self._mark(self.weight_names, **split, partition_dim=int(self.parallel_mode == "row"))
        if self.parallel_mode == "column":
            self._mark(self.bias_names, **split, partition_dim=0)
        elif self.parallel_mode == "row":
            self._mark(self.bias_names, sequence_parallel=self.sequence_parallel)
        norm = ("layer_norm_weight", "layer_norm_bias")
        self._mark(norm, sequence_parallel=self.sequence_parallel)

    def _products(self, inp: Tensor, rows: list[int], first: bool | None) -> Tensor:
        weights = [getattr(self, name) for name in self.weight_names]
        fused = self.fuse_wgrad_accumulation
        out: Tensor = WeightProducts.apply(inp, rows, self.wgrad_store, fused, first, *weights)  # type: ignore[no-untyped-call]
        return out

    def _biases(self, dtype: torch.dtype) -> list[Tensor]:
        return [getattr(self, name).to(dtype) for name in self.bias_names]

    def _group(self, mode: str) -> ProcessGroup | None:
        """The group to exchange with, if the layer is split in this way."""
        if self.parallel_mode != mode or self.tp_size == 1:
            return None
        if self.tp_group is None:
            raise RuntimeError("Call set_tensor_parallel_group() before the first forward pass.")
        return self.tp_group

    def _whole_input(self, inp: Tensor) -> Tensor:
        if (group := self._group("column")) is None:
            return inp
        if self.sequence_parallel:
            return exchanges.gathered(inp, group)
        return exchanges.with_summed_gradient(inp, group)

    def _outputs(self, whole: Tensor, first: bool | None) -> tuple[Any, ...]:
        """The product, and the bias if the caller is to add it."""
        out = self._products(whole, [whole.shape[:-1].numel()], first)
        if (group := self._group("row")) is not None:
            total = exchanges.summed_and_scattered if self.sequence_parallel else exchanges.summed
            out = total(out, group)
        bias = self._biases(out.dtype)[0] if self.use_bias else None
        if self.return_bias:
            return out, bias
        return (out if bias is None else out + bias,)


def _arguments(of_constructor: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in of_constructor.items() if name != "self"}


class Linear(_Projection):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: object = None,
        device: Device = "cuda",
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.rng_tracker_name, self.save_original_input = rng_tracker_name, save_original_input
        self._build([""], **_arguments(locals()))

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        refuse("Linear", fp8_output=fp8_output, fp8_grad=fp8_grad)
        outputs = self._outputs(self._whole_input(self._cast(inp)), is_first_microbatch)
        return outputs if len(outputs) > 1 else outputs[0]


class LayerNormLinear(_Projection):
    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: object = None,
        zero_centered_gamma: bool = False,
        device: Device = "cuda",
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        if normalization not in ("LayerNorm", "RMSNorm"):
            raise ValueError(f"normalization={normalization!r} is not 'LayerNorm' or 'RMSNorm'.")
        if parallel_mode == "row":
            raise ValueError("A norm needs whole rows, so parallel_mode cannot be 'row'.")
        self.eps, self.normalization = eps, normalization
        self.zero_centered_gamma = zero_centered_gamma
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = (
            return_layernorm_output and return_layernorm_output_gathered
        )
        options = {"device": placed(device), "dtype": params_dtype}
        scale = zeros_ if zero_centered_gamma else ones_
        self._add_parameter("layer_norm_weight", (in_features,), scale, **options)
        if normalization == "LayerNorm":
            self._add_parameter("layer_norm_bias", (in_features,), zeros_, **options)
        else:
            self.layer_norm_bias = None
        self._build([""], **_arguments(locals()))

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        refuse("LayerNormLinear", fp8_output=fp8_output, fp8_grad=fp8_grad)
        weight, bias = self.layer_norm_weight, self.layer_norm_bias
        normal = normalized(self._cast(inp), weight, bias, self.eps, self.zero_centered_gamma)
        whole = self._whole_input(normal)
        outputs = self._outputs(whole, is_first_microbatch)
        if self.return_layernorm_output:
            gathered = self.return_layernorm_output_gathered and self.sequence_parallel
            return *outputs, whole if gathered else normal
        return outputs if len(outputs) > 1 else outputs[0]


class GroupedLinear(_Projection):
    """It exchanges nothing, whatever its `parallel_mode`: that is left to the token dispatcher."""

    single_grouped_weight = single_grouped_bias = False

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = "cuda",
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        super().__init__(name)
        refuse("GroupedLinear", single_grouped_weight=single_grouped_weight)
        refuse("GroupedLinear", single_grouped_bias=single_grouped_bias)
        self.num_gemms, self.use_grouped_tensor = num_gemms, bool(use_grouped_tensor)
        self.rng_tracker_name, self.save_original_input = rng_tracker_name, save_original_input
        self._build([str(index) for index in range(num_gemms)], **_arguments(locals()))
        if bias and self.tp_size > 1:
            raise ValueError("GroupedLinear can have no bias under tensor parallelism.")

    def forward(
        self,
        inp: Tensor,
        m_splits: Tensor | Sequence[int],
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        refuse("GroupedLinear", out=out, dgrad_out=dgrad_out)
        rows = m_splits.tolist() if isinstance(m_splits, Tensor) else [int(n) for n in m_splits]
        if len(rows) != self.num_gemms:
            raise ValueError(f"m_splits has {len(rows)} sizes, for {self.num_gemms} weights.")
        result = self._products(self._cast(inp), rows, is_first_microbatch)
        if self.return_bias:
            return result, self._biases(result.dtype)
        if not self.use_bias:
            return result
        biases = zip(self._biases(result.dtype), rows, strict=True)
        return result + torch.cat([bias.expand(n, -1) for bias, n in biases]).view_as(result)

    def _mark_how_split(self) -> None:
        """From version 2.13, the library leaves the experts' marks to its caller."""

    def backward_dw(self) -> None:
        if self.wgrad_store.waiting:
            super().backward_dw()
