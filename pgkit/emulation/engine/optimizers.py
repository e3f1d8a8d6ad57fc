"""`FusedAdam` and `FusedSGD`, with the library's state dicts.

Adam counts its steps in each group of parameters. A state in fp16 is stored with a scale, and the
state dict has it in fp32. Unlike the library's, it also loads the state dict of torch's Adam, which
Megatron's checkpoints hold if they were saved without the library.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from pgkit.emulation.engine.base import OnlyWhereSupplied, refuse
from pgkit.emulation.engine.multi_tensor import local_part

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MASTER = "master_param"
_LOW_BITS = 16


def _joined(param: Tensor, remainder: Tensor) -> Tensor:
    """The fp32 value whose bits are those of a bf16 weight, plus a signed remainder."""
    return (param.float().view(torch.int32) + remainder).view(torch.float32)


def _split(master: Tensor, param: Tensor, remainder: Tensor) -> None:
    bits = master.view(torch.int32)
    rounded = (bits + (1 << _LOW_BITS - 1)) >> _LOW_BITS << _LOW_BITS
    param.copy_(rounded.view(torch.float32))
    remainder.copy_(bits - rounded)


class _Optimizer(torch.optim.Optimizer):
    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_only_where_supplied": OnlyWhereSupplied()}


class FusedAdam(_Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        refuse("FusedAdam", amsgrad=amsgrad, capturable=capturable)
        for name, dtype in (("exp_avg", exp_avg_dtype), ("exp_avg_sq", exp_avg_sq_dtype)):
            refuse("FusedAdam", **{f"FP8 ({name}_dtype={dtype})": dtype not in _FLOATS})
        if master_weights and master_weight_dtype not in (torch.float32, torch.float16):
            raise ValueError(f"Master weights must be fp32 or fp16, not {master_weight_dtype}.")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        self.adam_w_mode, self.capturable = int(adam_w_mode), capturable
        self.master_weights, self.master_weight_dtype = master_weights, master_weight_dtype
        self.exp_avg_dtype, self.exp_avg_sq_dtype = exp_avg_dtype, exp_avg_sq_dtype
        self.name_to_dtype_map = {
            "exp_avg": exp_avg_dtype,
            "exp_avg_sq": exp_avg_sq_dtype,
            _MASTER: master_weight_dtype,
        }
        self.use_decoupled_grad, self.set_grad_none = use_decoupled_grad, set_grad_none
        self.store_param_remainders = (
            store_param_remainders and master_weights and master_weight_dtype == torch.float32
        )
        self._scales: dict[Tensor, dict[str, Tensor]] = {}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        to_none = set_to_none is not False and self.set_grad_none is not False
        name = "decoupled_grad" if self.use_decoupled_grad else "grad"
        for group in self.param_groups:
            for param in group["params"]:
                if to_none:
                    setattr(param, name, None)
                elif (grad := getattr(param, name)) is not None:
                    grad.detach().zero_()

    def initialize_state(self, param: Tensor, store_param_remainders: bool) -> None:
        for name in ("exp_avg", "exp_avg_sq"):
            self._initialize_state(param, name, True)
        if self.master_weights:
            self._initialize_state(param, _MASTER, False, store_param_remainders)
            if not store_param_remainders:
                self.set_scaled_state(param, _MASTER, local_part(param).detach().float())

    def _initialize_state(
        self,
        param: Tensor,
        state_name: str,
        zero_buffer: bool,
        store_param_remainders: bool = False,
    ) -> None:
        dtype = torch.int16 if store_param_remainders else self.name_to_dtype_map[state_name]
        self.state[param][state_name] = torch.zeros_like(param, dtype=dtype)
        if dtype in (torch.float16, torch.bfloat16):
            scale = torch.ones(1, dtype=torch.float32, device=param.device)
            self._scales.setdefault(param, {})[state_name] = scale

    def _is_remainder(self, param: Tensor, name: str) -> bool:
        return self.store_param_remainders and name == _MASTER and param.dtype == torch.bfloat16

    def get_unscaled_state(
        self, param: Tensor, state_name: str, skip_unscale: bool = False
    ) -> Tensor:
        """A state in fp32, or a remainder, is the stored tensor itself. Any other is a copy."""
        stored = local_part(self.state[param][state_name])
        dtype = self.name_to_dtype_map[state_name]
        dtype = torch.int16 if self._is_remainder(param, state_name) else dtype
        if stored.dtype != dtype:
            raise TypeError(f"FusedAdam keeps {state_name} as {dtype}, and it is {stored.dtype}.")
        if dtype == torch.float16:
            return stored.float().mul_(self._scales[param][state_name][0])
        return stored.float() if dtype == torch.bfloat16 and not skip_unscale else stored

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        remainder = self._is_remainder(param, state_name)
        if unscaled_state.dtype != (dtype := torch.int16 if remainder else torch.float32):
            raise TypeError(f"FusedAdam takes {state_name} as {dtype}, not {unscaled_state.dtype}.")
        if state_name not in self.state[param]:
            self._initialize_state(param, state_name, False, remainder)
        stored = local_part(self.state[param][state_name])
        if stored.dtype == torch.float16 and stored.numel():
            scale, unscaled_state = (
                self._scales[param][state_name],
                unscaled_state.to(stored.device),
            )
            scale.copy_(unscaled_state.abs().max() / (torch.finfo(torch.float16).max / 2))
            unscaled_state = unscaled_state * torch.where(scale > 0, 1 / scale, 0)[0]
        stored.copy_(unscaled_state)

    def _with_states(self, saved: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
        """Each parameter that has a state in a state dict, and its key there."""
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if key in saved["state"]:
                    yield param, key

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for param, key in self._with_states(saved):
            saved["state"][key] = {
                name: _like(param, self.get_unscaled_state(param, name))
                for name in saved["state"][key]
            }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = [_as_fused(group, state_dict["state"]) for group in state_dict["param_groups"]]
        super().load_state_dict({"state": {}, "param_groups": groups})  # it would cast each state
        for param, key in self._with_states(state_dict):
            for name, value in state_dict["state"][key].items():
                if value is not None and name != "step":
                    value = value if self._is_remainder(param, name) else value.float()
                    self.set_scaled_state(param, name, local_part(value))

    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: object = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for param in group["params"]:
                if param.dtype not in _FLOATS:
                    raise TypeError(f"FusedAdam cannot update a parameter of {param.dtype}.")
                if not self.state[param]:
                    self.initialize_state(param, self._is_remainder(param, _MASTER))
                grad = getattr(param, "decoupled_grad" if self.use_decoupled_grad else "grad", None)
                if grad is not None:
                    self._update(param, local_part(grad), group)
        return loss

    @torch.no_grad()
    def _update(self, param: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        """An fp32 parameter is its own master, even if the state has a copy."""
        own, grad = local_part(param).data, grad.float()
        has_master = self.master_weights and param.dtype != torch.float32
        master = self.get_unscaled_state(param, _MASTER) if has_master else own.float()
        weight = _joined(own, master) if master.dtype == torch.int16 else master
        mean, square = (self.get_unscaled_state(param, name) for name in ("exp_avg", "exp_avg_sq"))

        decay, betas = group["weight_decay"], group["betas"]
        if not self.adam_w_mode:
            grad = grad + decay * weight
        mean.mul_(betas[0]).add_(grad, alpha=1 - betas[0])
        square.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
        first, second = (
            1 - b ** int(group["step"]) if group["bias_correction"] else 1 for b in betas
        )
        change = (mean / first).div_((square / second).sqrt_().add_(group["eps"]))
        if self.adam_w_mode:
            change.add_(weight, alpha=decay)
        weight.sub_(change.mul_(group["lr"]))

        self.set_scaled_state(param, "exp_avg", mean)
        self.set_scaled_state(param, "exp_avg_sq", square)
        if master.dtype == torch.int16:
            _split(weight, own, master)
            return
        own.copy_(weight)
        if has_master:
            self.set_scaled_state(param, _MASTER, weight)


def _as_fused(group: dict[str, Any], states: dict[int, Any]) -> dict[str, Any]:
    """A saved group, which may be of torch's Adam. That counts its steps in each state, though
    Megatron's distributed optimizer saves the count in the group."""
    refuse("FusedAdam", amsgrad=group.get("amsgrad", False), maximize=group.get("maximize", False))
    counts = {key: int(state["step"]) for key, state in states.items() if "step" in state}
    own = {counts[key] for key in group["params"] if key in counts}
    if len(own) > 1:
        raise ValueError(
            f"FusedAdam has one step count for a group, and this state has {sorted(own)}. Load it "
            "into torch's Adam, which Megatron uses outside replace_mpu()."
        )
    # A group that is empty here may have parameters on the rank that loads this rank's count.
    step = max(own or counts.values(), default=group.get("step"))
    return {"bias_correction": True} | group | ({} if step is None else {"step": int(step)})


def _like(param: Any, local: Tensor) -> Any:
    """A DTensor, if `param` is one."""
    if local_part(param) is param:
        return local
    layout = {"shape": param.shape, "stride": param.stride()}
    return type(param).from_local(local, param.device_mesh, param.placements, **layout)


class FusedSGD(_Optimizer):
    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("nesterov=True needs a momentum, and no dampening.")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "nesterov": nesterov})
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(set_to_none is not False and self.set_grad_none is not False)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._update(param, group)
        return loss

    @torch.no_grad()
    def _update(self, param: Any, group: dict[str, Any]) -> None:
        if param.dtype not in (torch.float32, torch.float16):
            raise TypeError(f"The library's FusedSGD leaves a parameter of {param.dtype} as it is.")
        state, momentum = self.state[param], group["momentum"]
        first = "momentum_buffer" not in state
        velocity = state.setdefault("momentum_buffer", torch.zeros_like(param))
        decay = group["weight_decay"] * param.float()
        change = param.grad.float() + (0 if self.wd_after_momentum else decay)
        if momentum:
            moved = change if first else momentum * velocity + (1 - group["dampening"]) * change
            velocity.copy_(moved)
            change = change + momentum * moved if group["nesterov"] else moved
        param.data.sub_(group["lr"] * (change + decay if self.wd_after_momentum else change))
