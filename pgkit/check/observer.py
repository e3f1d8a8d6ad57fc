"""Follow a program on one rank, and hand what it computes to a recorder or to the comparison."""

import contextlib
import inspect
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import attrs
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pgkit.check import models
from pgkit.check.corrections import TRAITS
from pgkit.check.models import Held, flat
from pgkit.check.records import MODEL_ROLES, CheckJob, Portion, Report, Spot
from pgkit.check.verdict import IncomparableError
from pgkit.errors import PgkitError
from pgkit.upstream.megatron import tapping
from pgkit.upstream.megatron.optimizers import Slot, slots_by_optimizer
from pgkit.upstream.megatron.wrappers import gather_parameters, is_ddp, unwrap

# Of a step's later ones, only the routers' outputs and the model's inputs and output are kept.
_DETAILED_MICROBATCHES = 2
# These follow from the layout, so a mistake in them is a fault, and not other data.
_NOT_DATA = re.compile(r"position|\bpos\b|pos_|attention_mask|attn_mask|rotary|cu_seqlens")
_LISTS = (torch.nn.ModuleList, torch.nn.Sequential)


@attrs.frozen(eq=False)
class Gradient:
    """A parameter's gradient, of which this rank applies the elements from `start` to `stop`."""

    held: Held
    elements: Tensor | None
    start: int
    stop: int


class Sink(Protocol):
    def begin(self, tensors: list[Held]) -> None:
        """A model is about to be called for the first time, or an optimizer has more tensors."""

    def activation(self, spot: Spot, stage: int, tensor: Tensor) -> None: ...

    def gradients(self, step: int, gradients: list[Gradient]) -> None:
        """An optimizer is about to take them."""

    def norm(self, step: int, norm: float, counted: dict[Held, Any]) -> None:
        """`counted` has what `Report.in_norm` has."""

    def end_step(self, step: int, tensors: list[Held]) -> None: ...

    def close(self) -> None: ...


@attrs.define(eq=False)
class _Model:
    """A module with parameters that the program itself calls, such as a pipeline's chunk."""

    module: Module
    label: str
    stage: int
    paths: dict[Module, str]
    tensors: list[Held]
    microbatches: int = 0
    passes_without_gradients: int = 0
    fingerprint: float | None = None


class Observer:
    """Once it has reported, it lets the program run on, since other ranks may wait for this one."""

    def __init__(self, job: CheckJob, report: Report, sink: Sink) -> None:
        self._job, self._report, self._sink = job, report, sink
        self.has_reported = False
        self._models: dict[Module, _Model] = {}
        self._inner: set[Module] = set()
        self._wrappers: dict[Module, None] = {}
        self._held: dict[int, Held] = {}
        self._running: _Model | None = None
        self._microbatch, self._calls = 0, Counter[str]()  # of the pass under way
        self._takes_the_data: str | None = None  # the first model that is trained
        self._loose = 0
        self._stepped: set[Held] = set()
        self._optimizers: list[object] = []  # those inside their step, outermost first

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """A program that fails before its last step leaves no report."""
        with (
            tapping.tapped(self),
            register_optimizer_step_pre_hook(lambda optimizer, *_: self._enter_step(optimizer)),
            register_optimizer_step_post_hook(lambda *_: self._leave_step()),
        ):
            try:
                yield
            except BaseException as error:
                is_clean = isinstance(error, SystemExit) and not error.code
                if is_clean or (self._stepped and self._step == self._job.steps):
                    self._guarded(self._end_program)
                raise
            self._guarded(self._end_program)

    def note(self, trait: str) -> None:
        self._report.traits.add(trait)

    def call(self, module: Module, run: Any, args: Any, kwargs: Any) -> object:
        if self.has_reported or self._optimizers:
            return run(module, *args, **kwargs)
        if model := self._running:
            output = run(module, *args, **kwargs)
            if (path := model.paths.get(module)) and self._keeps(path):
                self._guarded(self._output, model, path, self._calls[path], output)
                self._calls[path] += 1
            return output
        if not (model := self._guarded(self._begin_pass, module, args, kwargs)):
            return run(module, *args, **kwargs)
        self._running, self._calls, random_state = model, Counter(), torch.get_rng_state()
        try:
            output = run(module, *args, **kwargs)
        finally:
            self._running = None
        if not random_state.equal(torch.get_rng_state()):
            self.note("draws")
        if self._microbatch >= -_DETAILED_MICROBATCHES:
            self._guarded(self._output, model, "", 0, output)
        return output

    def step(self, optimizer: Any, run: Callable[[], Any]) -> object:
        self._enter_step(optimizer)
        try:
            result = run()
        finally:
            self._leave_step()
        if not self._optimizers:
            self._guarded(self._after_megatron_step, optimizer, result[1])
        return result

    @property
    def _step(self) -> int:
        return self._report.steps + 1

    def _keeps(self, path: str) -> bool:
        is_early = -_DETAILED_MICROBATCHES <= self._microbatch < _DETAILED_MICROBATCHES
        return is_early or (self._microbatch >= 0 and path.endswith("router"))

    def _guarded(self, work: Callable[..., Any], *args: object) -> Any:
        """An error of the check's own ends the check, and never reaches the program."""
        if self.has_reported:
            return None
        try:
            result = work(*args)
        except (PgkitError, OSError, MemoryError) as error:
            self._report.refusal = str(error) or "The machine has too little memory."
        except Exception:
            self._report.refusal = f"pgkit could not follow the program.\n{traceback.format_exc()}"
        if self._report.refusal or self._report.difference:
            self._submit()
        return None if self.has_reported else result

    def _submit(self) -> None:
        if not self.has_reported:
            self.has_reported = True
            self._sink.close()
            self._job.submit(self._report)

    def _begin_pass(self, module: Module, args: Any, kwargs: Any) -> _Model | None:
        if is_ddp(module):
            self._wrappers[module] = None
        if unwrap(module) is not module or isinstance(
            module, torch.nn.parallel.DistributedDataParallel
        ):
            return None
        if module not in self._models and (
            module in self._inner or next(module.parameters(), None) is None
        ):
            return None
        if self._stepped:
            self._end_step()
        if self.has_reported or self._report.difference:
            return None
        model = self._models.get(module) or self._adopt(module)
        if torch.is_grad_enabled():
            self._microbatch, model.microbatches = model.microbatches, model.microbatches + 1
            self._takes_the_data = self._takes_the_data or model.label
            self._require_unchanged(model)
        else:
            model.passes_without_gradients += 1
            self._microbatch = -model.passes_without_gradients
        if self._microbatch >= -_DETAILED_MICROBATCHES and not self._report.difference:
            self._inputs(model, args, kwargs)
        return model

    def _adopt(self, module: Module) -> _Model:
        named = list(models.named_modules(module))
        stages = (getattr(each, "vp_stage", None) for _, each in named)
        stage = next((each for each in stages if isinstance(each, int)), 0)
        label = kind = type(module).__name__
        if twins := sum(
            (type(each.module).__name__, each.stage) == (kind, stage)
            for each in self._models.values()
        ):
            label = f"{kind}#{twins + 1}"
        groups = models.groups_of(module)
        self._describe(named, groups, label, stage)
        tensors = self._hold(models.tensors_of(module, label, groups), label, stage)
        # Which tokens an expert gets, and in which order, depends on the layout.
        paths = {each: path for path, each in named if not models.is_in_experts(path)}
        self._models[module] = _Model(module, label, stage, paths, tensors)
        self._inner.update(module.modules())
        self._sink.begin(tensors)
        return self._models[module]

    def _adopt_loose(self, slots: list[Slot]) -> None:
        """Such as a learned temperature, or the parameters of a module whose `forward` is run."""
        unknown = (slot.parameter for slot in slots if id(slot.parameter) not in self._held)
        if loose := [each for each in unknown if _has_gradient(each)]:
            model = next(iter(self._models.values()))
            groups = models.groups_of(model.module)
            found = models.loose_tensors(loose, self._loose, model.label, groups)
            self._loose += len(loose)
            self._sink.begin(self._hold(found, model.label, model.stage))

    def _hold(
        self, found: Iterator[tuple[str, Tensor, list[Portion]]], label: str, stage: int
    ) -> list[Held]:
        tensors = []
        for path, tensor, parts in found:
            if id(tensor) not in self._held:
                tensors.append(Held(len(self._held), label, path, tensor, parts))
                self._held[id(tensor)] = tensors[-1]
                self._report.chunk_of[tensors[-1].number] = stage
        return tensors

    def _describe(
        self,
        named: list[tuple[str, Module]],
        groups: dict[str, dist.ProcessGroup],
        label: str,
        stage: int,
    ) -> None:
        report = self._report
        for role in groups.keys() & {*MODEL_ROLES, "dp"}:
            ranks = tuple(dist.get_process_group_ranks(groups[role]))
            if report.groups.setdefault(role, ranks) != ranks:
                raise IncomparableError(
                    f"The program's models have different {role.upper()} groups, "
                    f"{report.groups[role]} and {ranks}. Check one layout at a time."
                )
        for path, module in named:
            config, tp = getattr(module, "config", None), getattr(module, "tp_group", None)
            report.traits.update(name for name in TRAITS if getattr(config, name, None))
            if isinstance(module, _LISTS) and not any(hasattr(c, "layer_number") for c in module):
                report.lists[label, path, stage] = len(module)
            if isinstance(size := getattr(module, "vocab_size", None), int):
                report.vocabularies.add(int(size))
                if hasattr(size, "unpadded"):
                    report.traits.add("masked_padding")
            if isinstance(tp, dist.ProcessGroup) and not models.is_in_experts(path):
                ranks = tuple(dist.get_process_group_ranks(tp))
                replicas = set(ranks).intersection(report.groups.get("dp", ()))
                if len(replicas) > 1 and ranks != report.groups.get("expt_tp"):
                    report.misplaced = report.misplaced or (path or type(module).__name__, ranks)

    def _require_unchanged(self, model: _Model) -> None:
        trained = (held.tensor for held in model.tensors if held.tensor.requires_grad)
        before = model.fingerprint
        model.fingerprint = sum(float(flat(each)[:64].nan_to_num().sum()) for each in trained)
        if before not in (None, model.fingerprint):
            raise IncomparableError(
                "The program changes its weights without an optimizer of torch's or Megatron's, "
                "so its steps cannot be seen."
            )

    def _inputs(self, model: _Model, args: Any, kwargs: Any) -> None:
        names = list(inspect.signature(model.module.forward).parameters)
        names += [f"argument {number}" for number in range(len(names), len(args))]
        is_first = model.label == self._takes_the_data or self._microbatch < 0
        for name, tensor in tapping.tensors_in(
            dict(zip(names, args, strict=False)) | kwargs
        ).items():
            is_computed = tensor.is_floating_point() and (tensor.grad_fn or not is_first)
            if not (is_computed or _NOT_DATA.search(name)):
                models.require_wide(tensor, f"The input {name}")
                spot = Spot("input", self._step, model.label, self._microbatch, name)
                self._sink.activation(spot, model.stage, tensor.detach())

    def _output(self, model: _Model, path: str, call: int, output: object) -> None:
        tensor = tapping.first_tensor(output)
        if tensor is None or not (tensor.is_floating_point() and tensor.numel()):
            return
        models.require_wide(tensor, f"The output of {path or model.label}")
        spot = Spot("output", self._step, model.label, self._microbatch, path, call)
        self._sink.activation(spot, model.stage, tensor.detach())

        def on_gradient(gradient: Tensor | None) -> None:
            if gradient is not None:
                behind = spot._replace(kind="output gradient")
                self._guarded(self._sink.activation, behind, model.stage, gradient.detach())

        if tensor.grad_fn is not None:
            tensor.register_hook(on_gradient)

    def _enter_step(self, optimizer: object) -> None:
        if not self._optimizers:
            self._guarded(self._before_update, optimizer)
        self._optimizers.append(optimizer)

    def _leave_step(self) -> None:
        self._optimizers.pop()

    def _slots(self, optimizer: Any) -> list[Slot]:
        return [slot for _, slots in slots_by_optimizer(optimizer) for slot in slots]

    def _before_update(self, optimizer: object) -> None:
        if not self._models:
            raise IncomparableError(
                "An optimizer stepped before the program had called any module with parameters, "
                "so nothing was recorded."
            )
        self._take_gradients(self._slots(optimizer), isinstance(optimizer, torch.optim.Optimizer))

    def _take_gradients(self, slots: list[Slot], reads_grad: bool) -> None:
        if slots and not any(id(slot.parameter) in self._held for slot in slots):
            raise IncomparableError(
                "The optimizer's parameters belong to no module that the program has called."
            )
        self._adopt_loose(slots)
        gradients = []
        for slot in slots:
            if not (held := self._held.get(id(slot.parameter))):
                continue
            parameter = held.tensor
            if parameter.grad is not None and parameter.grad.stride() != parameter.stride():
                parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
            both = parameter.grad, getattr(parameter, "main_grad", None)
            found = [flat(each) for each in both[:: 1 if reads_grad else -1] if each is not None]
            stop = slot.start + slot.stepped.numel()
            gradients.append(Gradient(held, found[0] if found else None, slot.start, stop))
        self._stepped.update(gradient.held for gradient in gradients)
        self._sink.gradients(self._step, gradients)

    def _after_megatron_step(self, optimizer: Any, norm: object) -> None:
        if norm:
            held = {id(s.stepped): self._held.get(id(s.parameter)) for s in self._slots(optimizer)}
            counted = {
                own: (counts, ranks)
                for stepped, counts, ranks in tapping.in_the_norm(optimizer)
                if (own := held.get(stepped))
            }
            self._sink.norm(self._step, float(norm), counted)  # type: ignore[arg-type]
        # Otherwise the step ends with the next pass, since a loop may still work on the weights.
        if all(
            self._stepped.intersection(model.tensors)
            or not any(held.tensor.requires_grad for held in model.tensors)
            for model in self._models.values()
        ):
            for wrapper in self._wrappers:
                gather_parameters(wrapper)
            self._end_step()

    def _end_step(self) -> None:
        self._sink.end_step(self._step, list(self._held.values()))
        self._report.steps += 1
        self._stepped.clear()
        for model in self._models.values():
            model.microbatches, model.passes_without_gradients, model.fingerprint = 0, 0, None
        if self._report.steps == self._job.steps:
            self._submit()

    def _end_program(self) -> None:
        if not (self._job.needs_step or self._stepped or self._report.steps):
            trained = [held.tensor for held in self._held.values() if held.tensor.requires_grad]
            self._take_gradients([Slot(each, 0, each, False) for each in trained], True)
        if self._stepped:
            self._end_step()
        if not self._models:
            raise IncomparableError(
                "The program ended without calling a module with parameters, so nothing was "
                "recorded."
            )
        if not self._report.steps:
            raise IncomparableError("The program ended before its first optimizer step.")
        self._submit()


def _has_gradient(parameter: Tensor) -> bool:
    main = getattr(parameter, "main_grad", None)
    return parameter.grad is not None or (main is not None and bool(main.any()))
