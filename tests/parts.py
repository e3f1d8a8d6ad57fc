"""A tiny model with an encoder, its samples, and the same in plain torch."""

import copy

import torch
import torch.nn.functional as F

from pgkit import ModuleGroups, training
from pgkit.collections.collective import gather
from pgkit.tensors.box import Box
from pgkit.tensors.view import ModelView
from tests.models import VOCAB, provider, tiny_config

IMAGE, VIDEO = VOCAB - 1, VOCAB - 2
AFTER_LAYERS = (0, 2)
ADAM = {"lr": 1e-2, "adam_eps": 1e-3, "weight_decay": 0.1, "clip_grad": 0.5}


class Tower(torch.nn.Module):
    """Each patch sees the whole image. It gives a row for each, and two more for later layers."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = torch.nn.Linear(6, 16), torch.nn.Linear(16, 3 * 32)
        self.register_buffer("shift", torch.randn(16))

    def forward(self, patches):
        hidden = self.stem(patches).tanh()
        return self.head(hidden + hidden.mean(0) + self.shift).chunk(3, -1)


def encode_videos(tower, items):
    outputs = [tower(frames.view(int(grid[0]), -1, 6).mean(0)) for frames, grid in items]
    return [torch.cat(each) for each in zip(*outputs, strict=True)]


MEDIA = [
    training.Media("patches", IMAGE, len),
    training.Media(
        ("pixel_values_videos", "video_grid_thw"),
        VIDEO,
        lambda _, grid: grid[1],
        cost=lambda frames, _: len(frames),
        split=lambda frames, grids: zip(frames.split(grids.prod(1).tolist()), grids, strict=True),
        forward=encode_videos,
    ),
]


def language_of(groups):
    return groups["language"] if isinstance(groups, ModuleGroups) else groups


def build(groups, *, seed=7, change=None, ddp=None, adam=ADAM, **overrides):
    """`change(chunks, tower)` comes before DDP."""
    chunks = None
    if own := language_of(groups):
        own.rng.seed(seed)
        config = tiny_config(own.layout, num_layers=4, **overrides)
        chunks = training.get_model(provider(config), wrap_with_ddp=False, groups=own)
    torch.manual_seed(seed + torch.distributed.get_rank())  # the first rank's weights hold
    tower = Tower().to(overrides.get("params_dtype", torch.float32))
    if change:
        change(chunks or [], tower)
    chunks = chunks and training.wrap_model(chunks, ddp_config=ddp)
    encoder = training.Encoder(tower, MEDIA, after_layers=AFTER_LAYERS)
    model = training.MultimodalModel(chunks, {"vision": encoder}, groups=groups)
    return model, training.get_optimizer(model, adam)


def sample(generator, images=(), video=None):
    def text():
        length = int(torch.randint(1, 5, (), generator=generator))
        return torch.randint(VIDEO, (length,), generator=generator)

    pieces, media = [text(), text()], {}
    for size in images:
        pieces += [torch.full((size,), IMAGE), text()]
        media.setdefault("patches", []).append(torch.randn(size, 6, generator=generator))
    if video:
        pieces += [torch.full((video,), VIDEO), text()]
        media["pixel_values_videos"] = torch.randn(2 * video, 6, generator=generator)
        media["video_grid_thw"] = torch.tensor([[2, video]])
    ids = torch.cat(pieces)
    labels = ids[1:].masked_fill(ids[1:] >= VIDEO, -100)
    return {"input_ids": ids[:-1], "labels": labels, **media}


def samples_of(step):
    """Step 1 has no item at all, and step 2 one, so that most ranks have none."""
    kinds = {1: [{}] * 3, 2: [{}, {"images": [5]}, {}]}.get(step) or [
        *({"images": [9, 2]}, {}, {"images": [3], "video": 4}),
        *({"video": 1}, {"images": [1, 6, 1]}, {}, {"images": [13]}),
    ]
    generator = torch.Generator().manual_seed(step)
    return [sample(generator, **kind) for kind in kinds]


def batch_of(step, model):
    return training.pack(samples_of(step), 32, groups=model.groups)


def train(model, optimizer, steps):
    results = [training.train_step(model, optimizer, batch_of(step, model)) for step in steps]
    return [(each.loss, each.grad_norm, each.tokens) for each in results]


def whole_weights(model):
    """By checkpoint key, on every rank. It fails if replicas differ."""
    view = ModelView(model.chunks, model.own[0].groups)
    view.read()
    own = [(s.key, s.global_shape, s.box, s.tensor.float().cpu().numpy()) for s in view.weights()]
    whole = {}
    for shards in gather(own, model.members.group()).values():
        for key, shape, box, values in shards:
            full = whole.setdefault(key, torch.full(shape, torch.nan))
            part, tensor = full[box.slices_in(Box.whole(shape))], torch.from_numpy(values)
            assert part.isnan().all() or part.equal(tensor), f"replicas of {key} differ"
            part.copy_(tensor)
    return whole


class Plain:
    """The model of `build` in one process, with neither Megatron nor pgkit."""

    def __init__(self, weights, frozen=lambda key: False):
        self.weights = copy.deepcopy(weights)
        trained = {k: v.requires_grad_() for k, v in self.weights.items() if not frozen(k)}
        trained.pop("encoders.vision.shift", torch.zeros(0)).requires_grad_(False)
        self.trained = list(trained.values())
        plain = {key for key in trained if "norm" in key or key.endswith("bias")}
        groups = [
            {"params": [v for k, v in trained.items() if k not in plain]},
            {"params": [trained[key] for key in sorted(plain)], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups, ADAM["lr"], eps=ADAM["adam_eps"], weight_decay=ADAM["weight_decay"]
        )
        self._tower = Tower()

    def tower(self, patches):
        own = {key: self.weights[f"encoders.vision.{key}"] for key in self._tower.state_dict()}
        return torch.func.functional_call(self._tower, own, (patches,))

    def log_probs(self, sample):
        ids, weights = sample["input_ids"], self.weights
        rows = {IMAGE: [self.tower(patches) for patches in sample.get("patches", [])], VIDEO: []}
        if "video_grid_thw" in sample:
            rows[VIDEO] = [self.tower(sample["pixel_values_videos"].view(2, -1, 6).mean(0))]

        def placed(output):
            result = torch.zeros(len(ids), 32)
            for token in (token for token in rows if rows[token]):
                result[ids == token] = torch.cat([each[output] for each in rows[token]])
            return result

        hidden = weights["embedding.word_embeddings.weight"][ids] * (ids < VIDEO)[:, None]
        hidden = hidden + placed(0)
        for layer in range(4):
            hidden = self._layer(hidden, layer)
            if layer in AFTER_LAYERS:
                hidden = hidden + placed(1 + AFTER_LAYERS.index(layer))
        norm = (weights[f"decoder.final_layernorm.{name}"] for name in ("weight", "bias"))
        logits = F.layer_norm(hidden, [32], *norm) @ weights["output_layer.weight"].T
        return -F.cross_entropy(logits, sample["labels"], reduction="none")

    def _layer(self, hidden, layer):
        def weight(name):
            return self.weights[f"decoder.layers.{name}"][layer]

        def project(name, x):
            norm = weight(f"{name}.layer_norm_weight"), weight(f"{name}.layer_norm_bias")
            return F.layer_norm(x, [32], *norm) @ weight(f"{name}.weight").T

        def turned(x):
            angles = torch.arange(len(hidden))[:, None] * torch.tensor([1, 0.01, 1, 0.01])
            return x * angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angles.sin()

        qkv = project("self_attention.linear_qkv", hidden).view(-1, 4, 4, 4).permute(1, 2, 0, 3)
        q, k, v = qkv[:, :2], qkv[:, 2:3].expand(-1, 2, -1, -1), qkv[:, 3:].expand(-1, 2, -1, -1)
        mixed = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
        mixed = mixed.permute(2, 0, 1, 3).flatten(1)
        hidden = hidden + mixed @ weight("self_attention.linear_proj.weight").T
        gate, up = project("mlp.linear_fc1", hidden).chunk(2, -1)
        return hidden + (F.silu(gate) * up) @ weight("mlp.linear_fc2.weight").T

    def add(self, samples):
        tokens = sum(int((each["labels"] >= 0).sum()) for each in samples)
        loss = -sum(self.log_probs(each).sum() for each in samples) / tokens
        if loss.requires_grad:
            loss.backward()
        return loss.item(), float(tokens)

    def update(self):
        norm = torch.nn.utils.clip_grad_norm_(self.trained, ADAM["clip_grad"])
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    def train(self, steps):
        added = (self.add(samples_of(step)) for step in steps)
        return [(loss, self.update(), tokens) for loss, tokens in added]


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def assert_trains_as(plain, model, optimizer, steps):
    assert_close(train(model, optimizer, steps), plain.train(steps))
    assert_close(whole_weights(model), plain.weights)
