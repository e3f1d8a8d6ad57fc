"""Which adapters PEFT makes for a model under transformers 5, and their names. Pure."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator

import attrs

from pgkit.arguments import Json
from pgkit.errors import ConfigError, listed
from pgkit.families.architecture import Architecture
from pgkit.families.table import OUTPUT, ROUTER
from pgkit.families.weights import Address, Placed, RowRun, Stored, Weight, placed_rows

PREFIX = "base_model.model."
TEXT_ROOT = "model."
_OUTER = ("lm_head", "model.embed_tokens")
# PEFT does not take the names of linears, such as up_proj, for these families' experts and routers.
_WITHOUT_OLD_NAMES = ("qwen3_5_moe_text",)


@attrs.define(eq=False)
class Target:
    """A Hugging Face linear or, if it is a `parameter`, a router's weight or a layer's experts.

    Attributes:
        name: Of the module, or of the parameter.
        placed: Megatron's weights that hold its rows.
        key: The name of its adapters in Megatron's modules.
        stem: What its tensors' names start with in PEFT's files.
    """

    name: str
    parameter: bool
    placed: list[Placed] = attrs.Factory(list)
    rank: int = 0
    alpha: float = 0.0
    scale: float = 0.0
    key: str = ""
    stem: str = ""

    @property
    def inputs(self) -> int:
        return self.placed[0].row.columns[0]

    @property
    def outputs(self) -> int:
        if self.parameter:
            return self.placed[0].row.shape()[0]
        own = (part for p in self.placed for part in p.row.parts if self.holds(p.name_of(part)))
        return max(part.start + part.length for part in own)

    def holds(self, weight: str) -> bool:
        return weight == f"{self.name}.weight"

    def rows_in(self, placed: Placed) -> list[int]:
        """For each row of Megatron's weight, the row of `lora_B`, or -1 if it is another's."""
        rows = range(placed.row.shape()[0])
        if self.parameter:
            alternate = placed.row.transposed and placed.row.gated
            return [*rows[::2], *rows[1::2]] if alternate else list(rows)
        return [
            part.start + row if own else -1
            for part in placed.row.parts
            for own in [self.holds(placed.name_of(part))]
            for row in range(part.length)
        ]

    def address(self, placed: Placed, matrix: str) -> Address:
        host = re.sub(r"\.(weight(\.\w+)?|gate_weight)$", "", placed.address.key)
        return placed.address._replace(key=f"{host}.lora.{self.key}.{matrix}")


def rooted(name: str, root: str) -> str:
    """A text model's `name`, in a model whose text layers lie under `root`."""
    return root + name.removeprefix(TEXT_ROOT) if name.startswith(TEXT_ROOT) else name


def targets_of(model: Architecture, config: Json, root: str = TEXT_ROOT) -> list[Target]:
    """Raises `ConfigError` if `config` names nothing, or something that pgkit cannot adapt.

    `config` names modules as they lie under `root`. The targets have a text model's names.
    """
    candidates, old_names = _candidates(model)
    modules, parameters = config["target_modules"], set(config["target_parameters"] or ())
    modules = modules or []
    _refuse_what_has_no_adapter(model, candidates, config, root)
    ranks, alphas = dict(config["rank_pattern"]), dict(config["alpha_pattern"])
    if model.family in _WITHOUT_OLD_NAMES:
        _refuse_parameters_as_modules(candidates, config, root)
    elif old_names and root == TEXT_ROOT:  # PEFT translates them only for a text model's class
        if isinstance(modules, str):
            modules = _leaves(modules, candidates, old_names, config)
        if _fuse(modules, old_names, parameters):
            ranks[r".*\.gate_up_proj"] = 2 * config["r"]
            alphas[r".*\.gate_up_proj"] = 2 * config["lora_alpha"]
    targets = []
    for target in candidates:
        name = rooted(target.name, root)
        if _ends(name, parameters) if target.parameter else _chosen(name, modules, config):
            target.rank = int(_by_pattern(ranks, name, config["r"]))
            target.alpha = _by_pattern(alphas, name, config["lora_alpha"])
            divisor = math.sqrt(target.rank) if config["use_rslora"] else target.rank
            target.scale = target.alpha / divisor
            targets.append(target)
    _check(targets, modules, config, rooted(candidates[0].name, root))
    _name(targets)
    return targets


def _refuse_what_has_no_adapter(
    model: Architecture, candidates: list[Target], config: Json, root: str
) -> None:
    modules = config["target_modules"] or []
    convolutions = [f"model.layers.{layer}.linear_attn.conv1d" for layer in model.linear_layers]
    others = [rooted(name, root) for name in (*_OUTER, *convolutions)]
    for name in others:
        if modules != "all-linear" and _chosen(name, modules, config):
            raise ConfigError(
                f"lora.target_modules names {name}, which pgkit cannot adapt. Drop it."
            )
    for name in (*others, *(rooted(t.name, root) for t in candidates if not t.parameter)):
        if _ends(f"{name}.weight", config["target_parameters"]):
            raise ConfigError(
                f"lora.target_parameters names {name}.weight, and pgkit takes only experts and "
                "routers there. Name a projection in target_modules."
            )


def _refuse_parameters_as_modules(candidates: list[Target], config: Json, root: str) -> None:
    if not isinstance(modules := config["target_modules"], list):
        return
    for name in (rooted(target.name, root) for target in candidates if target.parameter):
        for named in (name, name.rpartition(".")[0]):
            # The shared expert has a linear of that name.
            if _chosen(named, [each for each in modules if each != "down_proj"], config):
                raise ConfigError(
                    f"lora.target_modules names {named}, which is no linear. "
                    f"Give {name[name.index('mlp.') :]!r} in target_parameters."
                )


def _candidates(model: Architecture) -> tuple[list[Target], dict[str, str]]:
    """And for the names that transformers 4 had for a router and for experts, today's."""
    found: dict[str, Target] = {}
    old_names: dict[str, str] = {}
    for placed in placed_rows(attrs.evolve(model, predictions=0)):
        row = placed.row
        if placed.address.layer is None or len(row.columns) != 1:
            continue
        if row.per_expert or row.key.startswith(ROUTER):
            name = placed.prefix + (row.stacked_name or row.parts[0].name)
            found.setdefault(name, Target(name, True)).placed.append(placed)
            for part in row.parts if row.stacked_name else ():
                new = "gate.weight" if not row.per_expert else name.rpartition(".")[2]
                old_names[part.name.split(".")[-2]] = new
            continue
        for name in dict.fromkeys(placed.name_of(p).removesuffix(".weight") for p in row.parts):
            found.setdefault(name, Target(name, False)).placed.append(placed)
    return list(found.values()), old_names


def _leaves(
    pattern: str, candidates: list[Target], old_names: dict[str, str], config: Json
) -> list[str]:
    """In a model with experts, PEFT turns a pattern into the last words of what it matches."""
    names = [target.name for target in candidates if not target.parameter]
    for target in (target for target in candidates if target.parameter):
        for old, new in old_names.items():
            names += [target.name.removesuffix(new) + old] * target.name.endswith(f".{new}")
    matched = (name for name in names if pattern == "all-linear" or _chosen(name, pattern, config))
    return sorted({name.rpartition(".")[2] for name in matched})


def _fuse(modules: list[str], old_names: dict[str, str], parameters: set[str]) -> bool:
    """Add the parameters that `modules` stand for. Says whether gate and up are among them."""
    named = set()
    for module in modules:
        head, dot, old = module.rpartition(".")
        if old in old_names and re.search(r"experts\.\d+$", head):
            raise ConfigError(
                f"lora.target_modules names {module}, and PEFT adapts a layer's experts together. "
                "Give target_parameters=['mlp.experts.gate_up_proj', 'mlp.experts.down_proj']."
            )
        inside = "mlp" if old == "gate" else "experts"
        if old in old_names and head.rpartition(".")[2] in ("", inside):
            parameters.add(head + dot + old_names[old])
            named.add(old)
    halves = {old for old, new in old_names.items() if new == "gate_up_proj"}
    if halves & named and halves - named:
        raise ConfigError(
            f"lora.target_modules has {min(halves & named)} without {min(halves - named)}, and "
            "the experts have them as one. Give both, or neither."
        )
    return bool(halves & named)


def _ends(name: str, endings: str | Collection[str] | None) -> bool:
    if isinstance(endings, str):
        return re.fullmatch(endings, name) is not None
    words = name.split(".")
    return any(".".join(words[start:]) in (endings or ()) for start in range(len(words)))


def _chosen(name: str, modules: str | list[str], config: Json) -> bool:
    if _ends(name, config["exclude_modules"]):
        return False
    if isinstance(modules, str) or name in modules:
        return modules == "all-linear" or _ends(name, modules)
    layers = config["layers_to_transform"]
    return _ends(name, modules) and (not layers or _layer(name, config["layers_pattern"]) in layers)


def _layer(name: str, patterns: list[str] | None) -> int | None:
    """The number that follows one of `patterns` in `name`."""
    for pattern in patterns or [r"[^.]*"]:
        if found := re.match(rf"(?:^|.*?\.){pattern}\.(?P<number>\d+)\.", name):
            return int(found["number"])
    return None


def matches_pattern(pattern: str, name: str) -> bool:
    """For a key of `rank_pattern` or `alpha_pattern`."""
    return re.match(rf"(.*\.)?({pattern})$", name) is not None


def _by_pattern(values: dict[str, float], name: str, default: float) -> float:
    return next((value for key, value in values.items() if matches_pattern(key, name)), default)


def _check(targets: list[Target], modules: object, config: Json, example: str) -> None:
    if not targets:
        raise ConfigError(
            f"lora.target_modules={modules!r} and target_parameters="
            f"{config['target_parameters']!r} match nothing. Name the model's projections, such "
            f"as {example}, or give 'all-linear'."
        )
    on_weights = [t.name for t in targets if t.parameter or t.name.endswith("shared_expert_gate")]
    if on_weights and config["lora_dropout"]:
        raise ConfigError(
            f"lora.lora_dropout={config['lora_dropout']} cannot be applied to "
            f"{listed(on_weights, 2)}. Give 0, or leave those out."
        )


def _name(targets: list[Target]) -> None:
    ranks, wrapped = defaultdict(set), set()
    for target in targets:
        target.key = target.name.removesuffix(".weight").rpartition(".")[2]
        ranks[target.placed[0].row.key, target.key].add(target.rank)
    for target in reversed(targets):
        # Megatron stacks the layers' tensors of one name, which must then have one shape.
        if len(ranks[target.placed[0].row.key, target.key]) > 1:
            target.key += f"_r{target.rank}"
        module = target.name.rpartition(".")[0] if target.parameter else target.name
        # PEFT wraps a module once for each of its parameters, the last one outermost.
        target.stem = PREFIX + module + ".base_layer" * (module in wrapped)
        wrapped.add(module)


def adapter_weights(model: Architecture, config: Json) -> list[Weight]:
    """The tensors of PEFT's file: each adapter's two, and the head's."""
    weights = [w for target in targets_of(model, config) for w in _matrices(model, target)]
    for placed in placed_rows(attrs.evolve(model, layers=0, predictions=0)) if model.labels else ():
        if placed.row.key.startswith(OUTPUT.removesuffix("weight")):
            shape, axes = placed.row.shape(), tuple(range(1 + len(placed.row.columns)))
            run = RowRun(placed.address, shape, 0, shape[0], (0,) * len(shape), axes)
            weights.append(_weight(PREFIX + placed.row.parts[0].name, shape, [run], None, False))
    return weights


def _matrices(model: Architecture, target: Target) -> Iterator[Weight]:
    """PEFT lays experts' `lora_A` one after another, and interleaves the columns of `lora_B`."""
    rank, of_experts = target.rank, target.placed[0].row.per_expert
    count, placed = (model.experts, target.placed) if of_experts else (1, target.placed[:1])
    for matrix, whole in (("lora_A", (rank, target.inputs)), ("lora_B", (target.outputs, rank))):
        first = matrix == "lora_A"
        runs = [
            RowRun(
                *(target.address(each, matrix), whole, 0, whole[0]),
                offset=(expert, 0, 0) if first else (0, 0, expert),
                axes=(1, 2) if first else (0, 1),
            )
            for expert, each in enumerate(placed)
        ]
        shape = (count * rank, whole[1]) if first else (whole[0], rank * count)
        inner = (0, rank) if first else (1, count)
        yield _weight(f"{target.stem}.{matrix}.weight", shape, runs, inner, True)


def _weight(
    name: str, shape: tuple[int, ...], runs: list[RowRun], inner: tuple[int, int] | None, wide: bool
) -> Weight:
    return Weight(name, shape, tuple(runs), (Stored(name, shape, (0,) * len(shape)),), inner, wide)
