"""A running vLLM beside a trainer, and what each of them makes of the same prompt."""

import concurrent.futures
import json
import os

import peft
import PIL.Image
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
import vllm
from verl.workers.rollout.vllm_rollout import utils as verl_worker
from vllm.lora.request import LoRARequest

from pgkit import ConfigError, GroupError, Layout, ProcessGroupCollection, hf, training
from pgkit.checkpoint import CheckpointError
from pgkit.families.fields import read_architecture
from pgkit.families.multimodal import text_config
from pgkit.integrations.verl.adapters import RolloutAdapter, fields_for_rollout
from pgkit.integrations.vllm import LLMReceiver
from pgkit.rollout import WeightSender
from tests.hf import tiny, tiny_vision
from tests.integrations import in_verl

OURS = "pgkit.integrations.vllm.WorkerExtension"
VERLS = f"{verl_worker.__name__}.vLLMColocateWorkerExtension"
ADAPTER = LoRARequest(
    verl_worker.VLLM_LORA_NAME, verl_worker.VLLM_LORA_INT_ID, verl_worker.VLLM_LORA_PATH
)
WORDS = list(range(3, 40))  # more than two blocks, which the prefix cache keeps
LORA = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False}


def engine(folder, extension=OURS, **options):
    """With random weights. By default each rank of the world has one of its workers."""
    usual = {"load_format": "dummy", "dtype": "float32", "enforce_eager": True, "seed": 0}
    usual |= {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 64}
    usual |= {"block_size": 16, "kv_cache_memory_bytes": 2**22, "skip_mm_profiling": True}
    usual |= {"distributed_executor_backend": "external_launcher"}
    usual |= {"tensor_parallel_size": int(os.environ["WORLD_SIZE"])}
    return vllm.LLM(str(folder), worker_extension_cls=extension, **usual | options)


def text_prompt():
    """For vLLM, and for the trainer."""
    return {"prompt_token_ids": WORDS}, {"input_ids": torch.tensor([WORDS])}


def image_prompt(folder):
    pixels = torch.randint(256, (8, 12, 3), generator=torch.Generator().manual_seed(0))
    image = PIL.Image.fromarray(pixels.byte().numpy())
    text = " ".join(f"w{number}" for number in WORDS)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    mark = getattr(processor, "boi_token", "<|vision_start|><|image_pad|><|vision_end|>")
    text = f"w5 {mark} {text}"
    sample = processor(text=[text], images=[image], return_tensors="pt")
    wanted = ("input_ids", "pixel_values", "image_grid_thw")
    sample = {name: each for name, each in sample.items() if name in wanted}
    return {"prompt": text, "multi_modal_data": {"image": image}}, sample


def generate(llm, prompt, adapter=None):
    """Some tokens, and their probabilities."""
    ordinary = list(range(tiny_vision.IMAGE))
    sampling = vllm.SamplingParams(
        max_tokens=5,
        logprobs=0,
        ignore_eos=True,
        detokenize=False,
        seed=0,
        allowed_token_ids=ordinary,
    )
    (answer,) = llm.generate(prompt[0], sampling, lora_request=adapter, use_tqdm=False)[0].outputs
    found = [
        each[token].logprob for token, each in zip(answer.token_ids, answer.logprobs, strict=True)
    ]
    return torch.tensor([answer.token_ids]), torch.tensor(found).exp()


def batch_of(prompt, tokens):
    ids = torch.cat([prompt[1]["input_ids"], tokens], dim=1)
    return [prompt[1] | {"input_ids": ids[:, :-1], "labels": ids[:, 1:]}]


def distance(llm, model, prompt, adapter=None):
    """The most by which vLLM's probabilities and the trainer's differ."""
    tokens, found = generate(llm, prompt, adapter)
    (expected,) = training.compute_log_probs(model, batch_of(prompt, tokens))
    return (found - expected[0, -len(found) :].exp()).abs().max().item()


def new_store():
    is_first, port = dist.get_rank() == 0, [0]
    if is_first:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        port = [store.port]
    dist.broadcast_object_list(port)
    return store if is_first else dist.TCPStore("127.0.0.1", port[0])


def together(sending, receiving):
    """The two ends of a hand-over wait for each other. It gives a finished future for each."""
    with concurrent.futures.ThreadPoolExecutor() as threads:
        return threads.submit(sending), threads.submit(receiving)


def connect(model, llm):
    store, workers = new_store(), llm.llm_engine.vllm_config.parallel_config.world_size
    return together(
        lambda: WeightSender(model, store, receivers=workers, timeout=300),
        lambda: LLMReceiver(llm, store, timeout=300),
    )


def give_as_verl_does(llm, weights, peft_config, base_sync_done):
    """What its worker calls once the tensors have crossed from the trainer's process."""
    llm.collective_rpc("remove_lora", args=(ADAPTER.lora_int_id,))
    llm.collective_rpc("_update_weights", args=(list(weights), peft_config, base_sync_done))
    llm.reset_prefix_cache()


def whole_weights(folder):
    """The distances before and after each step's hand-over."""
    prompt, found = text_prompt(), {"before": [], "after": []}
    with ProcessGroupCollection.create(Layout(2), timeout=300) as groups:
        model = hf.from_pretrained(folder, groups=groups, dtype="fp32", progress=False)
        optimizer = training.get_optimizer(model, {"lr": 1e-2})
        llm = engine(folder)
        sender, receiver = (each.result() for each in connect(model, llm))
        with sender, receiver:
            for step in (1, 2):
                training.train_step(model, optimizer, batch_of(prompt, torch.tensor([[1, 2]])))
                found["before"].append(distance(llm, model, prompt))
                ends = together(sender.send, receiver.receive)
                assert [end.result() for end in ends] == [step] * 2
                found["after"].append(distance(llm, model, prompt))
    return found


def merged_and_apart(folder, lora, sees, has_experts):
    """The distances before and after a hand-over, and without and with the adapter apart."""
    prompt = image_prompt(folder) if sees else text_prompt()
    with ProcessGroupCollection.create(Layout(2), timeout=300) as groups:
        config = json.loads((folder / "config.json").read_text())
        shape = read_architecture(text_config(config) if sees else config)
        lora = fields_for_rollout(LORA | lora, shape, multimodal=sees)
        options = {"lora": lora, "dtype": "fp32", "progress": False, "vision": sees}
        model = hf.from_pretrained(folder, groups=groups, **options)
        llm = engine(folder)
        found = {"before": distance(llm, model, prompt)}  # which also fills vLLM's caches
        sender, receiver = (each.result() for each in connect(model, llm))
        with sender, receiver:
            assert [each.result() for each in together(sender.send, receiver.receive)] == [1, 1]
        found["merged"] = distance(llm, model, prompt)

        if sees and has_experts:  # vLLM reads their makers' form, which transformers does not write
            with hf.adapter_disabled(model):
                base = {name: each.contiguous() for name, each in hf.iter_weights(model)}
            if not dist.get_rank():
                safetensors.torch.save_file(base, folder / "base")
                (folder / "base").replace(folder / "model.safetensors")
            dist.barrier()
        load_format = "safetensors" if has_experts else "dummy"
        llm = engine(folder, VERLS, enable_lora=True, max_lora_rank=8, load_format=load_format)
        adapter = RolloutAdapter(model)
        adapter.require_fit(8, load_format)
        if not has_experts:
            with hf.adapter_disabled(model):
                give_as_verl_does(llm, hf.iter_weights(model), adapter.config, False)
        give_as_verl_does(llm, adapter.weights(), adapter.config, True)
        found["without"] = distance(llm, model, prompt)
        found["apart"] = distance(llm, model, prompt, ADAPTER)
    return found


def with_own_workers(folder):
    """The distances before and after the hand-over of each step."""
    prompt, found = text_prompt(), {"before": [], "after": []}
    del os.environ["CUDA_VISIBLE_DEVICES"]  # run_ranks empties it, and vLLM then expects Triton
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]  # or else no worker hosts their store
    workers = {"distributed_executor_backend": "mp", "tensor_parallel_size": 2}
    llm = engine(folder / "model", enable_expert_parallel=True, **workers)
    with ProcessGroupCollection.create(Layout(1), timeout=300) as groups:
        shallow = hf.from_pretrained(folder / "shallow", groups=groups, progress=False)
        for end in connect(shallow, llm):
            with pytest.raises(ConfigError, match=r"no weights for vLLM's model\.layers\.1\."):
                end.result()
        model = hf.from_pretrained(folder / "model", groups=groups, progress=False)
        optimizer = training.get_optimizer(model, {"lr": 1e-2})
        earlier = [each.result() for each in connect(model, llm)]
        sender, receiver = (each.result() for each in connect(model, llm))
        for end in earlier:
            end.close()
        assert receiver.version is None
        for step in (1, 2):
            training.train_step(model, optimizer, batch_of(prompt, torch.tensor([[1, 2]])))
            found["before"].append(distance(llm, model, prompt))
            assert [end.result() for end in together(sender.send, receiver.receive)] == [step] * 2
            found["after"].append(distance(llm, model, prompt))
        sender.close()
        with receiver, pytest.raises(GroupError, match="Sender 0 has closed"):
            receiver.receive()
        assert receiver.version == 2
    llm.llm_engine.engine_core.shutdown()
    return found


def from_verls_actor(folder):
    """With verl's default targets. The distances without and with the adapter, after a step."""

    def actor_with(*settings, **rollout):
        own = [f"actor_rollout_ref.model.{each}" for each in settings]
        rollout = {"name": "vllm"} | rollout
        own += [f"actor_rollout_ref.rollout.{name}={value}" for name, value in rollout.items()]
        return in_verl.worker_of(in_verl.ppo_config(folder, own), "actor")

    actor, prompt = actor_with("lora_rank=8").engine, text_prompt()
    training.train_step(actor.model, actor.optimizer, batch_of(prompt, torch.tensor([[1, 2]])))
    llm = engine(folder / "model", VERLS, enable_lora=True, max_lora_rank=8, load_format="auto")
    with pytest.raises(ConfigError, match=f"worker_extension_cls='{OURS}'"):
        LLMReceiver(llm, new_store())
    give_as_verl_does(llm, *actor.get_per_tensor_param(base_sync_done=True), True)

    hf.save_pretrained(actor.model, folder / "adapter", progress=False)
    in_peft = peft.PeftModel.from_pretrained(tiny.reload(folder / "model"), folder / "adapter")
    (batch,) = batch_of(prompt, torch.tensor([[1]]))
    tokens = torch.distributions.Categorical(logits=in_peft(batch["input_ids"]).logits)
    (own,) = training.compute_log_probs(actor.model, [batch])
    torch.testing.assert_close(own, tokens.log_prob(batch["labels"]))

    with pytest.raises(ConfigError, match=r"Give rollout\.load_format=auto"):
        actor_with("lora_rank=8", load_format="dummy")
    with pytest.raises(ConfigError, match="has rank 8, and verl starts the rollout for rank 1"):
        actor_with("lora_rank=1", f"lora_adapter_path={folder}/adapter")
    actor_with("lora_rank=4", f"lora_adapter_path={folder}/adapter")  # verl makes that 8
    with pytest.raises(ConfigError, match="does not apply the adapter of kv_b_proj"):
        actor_with("lora_rank=4", f"path={folder}/latent", "target_modules=[kv_b_proj]")

    # Another rollout gets PEFT's own adapter, whose checkpoint then resumes merged, or not at all.
    other = actor_with("lora_rank=8", name="sglang").engine
    weights, _ = other.get_per_tensor_param(base_sync_done=True)
    expected = dict(hf.iter_weights(other.model, merge_lora=False))
    tiny.assert_same_bits(dict(weights), expected)
    other.save_checkpoint(str(folder / "saved"))
    merging = actor_with("lora_rank=8", "lora.merge=true").engine
    merging.load_checkpoint(str(folder / "saved"))
    tiny.assert_same_bits(dict(hf.iter_weights(merging.model, merge_lora=False)), expected)
    with pytest.raises(CheckpointError, match=r"was saved with lora\.alpha_pattern"):
        actor.load_checkpoint(str(folder / "saved"))
    attention = ("lora_rank=8", "target_modules=[q_proj,o_proj]")
    actor_with(*attention, name="sglang").engine.save_checkpoint(str(folder / "attention"))
    actor_with(*attention).engine.load_checkpoint(str(folder / "attention"))
    return distance(llm, actor.model, prompt), distance(llm, actor.model, prompt, ADAPTER)
