"""GRPO and PPO in transformers and torch's AdamW, on the rollouts that verl wrote down."""

from collections import defaultdict

import torch

from tests.hf import tiny

LONGEST, CLIP, DUAL_CLIP, VALUE_CLIP = 6, 0.2, 3.0, 0.5


class Replay:
    """With a critic it is PPO, and without one GRPO."""

    def __init__(self, actor, *, lr, critic=None, kl=0.0, epochs=1):
        import transformers

        self.encode = transformers.PreTrainedTokenizerFast.from_pretrained(actor).encode
        self.actor, self.reference = tiny.reload(actor), tiny.reload(actor)
        self.critic = critic and tiny.with_eager_experts(
            transformers.AutoModelForTokenClassification.from_pretrained(critic)
        )
        self.optimizers = {each: adamw(each, lr) for each in (self.actor, self.critic) if each}
        self.kl, self.epochs = kl, epochs

    def step(self, rollouts):
        """The metrics that verl should have logged."""
        samples = [(self.encode(each["input"]), self.response(each)) for each in rollouts]
        lengths = torch.tensor([len(response) for _, response in samples])
        scores = torch.tensor([each["score"] for each in rollouts])
        with torch.no_grad():
            old, reference = log_probs(self.actor, samples), log_probs(self.reference, samples)
            old_values = self.critic and outputs(self.critic, samples)[:, 0]
        metrics = {}
        if self.critic:
            returns = scores.repeat_interleave(lengths)  # verl's gamma and lambda are 1
            gains = returns - old_values
            advantages = (gains - gains.mean()) * (gains.var() + 1e-8).rsqrt()

            def value_losses():
                values = outputs(self.critic, samples)[:, 0]
                near = values.clamp(old_values - VALUE_CLIP, old_values + VALUE_CLIP)
                loss = torch.maximum((values - returns) ** 2, (near - returns) ** 2).mean() / 2
                return loss, {"vf_loss": loss}

            metrics |= self.update("critic", self.critic, value_losses)
        else:
            advantages = within_groups(scores, rollouts).repeat_interleave(lengths)

        def policy_losses():
            new = log_probs(self.actor, samples)
            ratio = (new - old).exp()
            each = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - CLIP, 1 + CLIP))
            loss = each.where(advantages >= 0, each.minimum(-advantages * DUAL_CLIP)).mean()
            kl = ((reference - new).exp() - (reference - new) - 1).clamp(max=10).mean()
            return loss + self.kl * kl, {"pg_loss": loss} | ({"kl_loss": kl} if self.kl else {})

        return metrics | self.update("actor", self.actor, policy_losses)

    def response(self, rollout):
        """verl's text leaves out the token that ends a response."""
        return [*self.encode(rollout["output"]), 0][:LONGEST]

    def update(self, role, model, losses):
        means = defaultdict(float)
        for _ in range(self.epochs):
            loss, parts = losses()
            loss.backward()
            parts["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            self.optimizers[model].step()
            self.optimizers[model].zero_grad()
            for name, value in parts.items():
                means[f"{role}/{name}"] += value.item() / self.epochs
        return means


def adamw(model, lr):
    decayed = [p for p in model.parameters() if p.dim() > 1]
    others = {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0}
    return torch.optim.AdamW([{"params": decayed}, others], lr=lr, eps=1e-4, weight_decay=0.01)


def outputs(model, samples):
    """At each position that a response's token follows."""
    return torch.cat(
        [
            model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
            for prompt, response in samples
        ]
    )


def log_probs(model, samples):
    tokens = torch.tensor([token for _, response in samples for token in response])
    return outputs(model, samples).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def within_groups(scores, rollouts):
    groups = [scores[[other["input"] == each["input"] for other in rollouts]] for each in rollouts]
    means, spreads = (torch.stack(list(map(of, groups))) for of in (torch.mean, torch.std))
    return (scores - means) / (spreads + 1e-6)
