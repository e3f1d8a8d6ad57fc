"""Megatron's other models and its inference engine, on CPU ranks."""

import functools
import inspect

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig

from pgkit import Layout, ProcessGroupCollection, hf
from pgkit.testing import run_ranks
from tests.check.warm import check_main

pytestmark = pytest.mark.newest
TOKENS = torch.arange(16).view(2, 8) * 3 % 32
PROMPTS = ([5, 9, 13, 2], [7, 3, 21, 40, 11, 8])


def config(**more):
    sizes = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "init_method_std": 0.3}
    # Weights that are drawn on the CPU are drawn whole, so they are the same under any TP.
    alike = {"use_cpu_initialization": True, "hidden_dropout": 0.0, "attention_dropout": 0.0}
    tp = mpu.get_tensor_model_parallel_world_size()
    return TransformerConfig(**sizes | alike | more, tensor_model_parallel_size=tp)


def bert():
    from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
    from megatron.core.models.bert.bert_model import BertModel
    from megatron.core.transformer.enums import AttnBackend

    model = BertModel(config(attention_backend=AttnBackend.local), 0, bert_layer_local_spec, 32, 8)
    mask = (torch.arange(8) < torch.tensor([[8], [5]])).cuda()
    return model, lambda: model(TOKENS.cuda(), mask, lm_labels=TOKENS.flip(1))[0]


def t5():
    from megatron.core.models.T5 import T5Model, t5_spec

    blocks = (
        t5_spec.get_t5_encoder_with_local_block_spec,
        t5_spec.get_t5_decoder_with_local_block_spec,
    )
    model = T5Model(config(), config(), *(block(2) for block in blocks), 32, 8)
    seen = torch.zeros(2, 1, 8, 8, dtype=torch.bool, device="cuda")
    masks = (seen, (~seen).triu(1), seen)
    return model, lambda: model(TOKENS.cuda(), TOKENS.flip(0), *masks, lm_labels=TOKENS.flip(1))


def llava():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.models.multimodal.llava_model import DEFAULT_IMAGE_TOKEN_INDEX, LLaVAModel
    from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_local_spec
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.mlp import MLPSubmodules

    language, vision = config(), config()
    language.language_model_type, vision.vision_model_type = "dummy", "clip"
    model = LLaVAModel(
        *(language, get_gpt_layer_local_spec(), 32, 32),
        *(vision, get_vit_layer_with_local_spec(), False),
        *(config(), MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)),
        img_h=28,
        img_w=28,
    )
    images = torch.linspace(-1, 1, 2 * 3 * 28 * 28, device="cuda").view(2, 3, 28, 28)
    inputs = TOKENS.index_fill(1, torch.tensor(2), DEFAULT_IMAGE_TOKEN_INDEX)
    positions, tiles = torch.arange(8).expand(2, 8), torch.ones(2, dtype=torch.int)
    targets = {"labels": TOKENS.flip(1), "loss_mask": torch.ones(2, 8), "num_image_tiles": tiles}
    return model, lambda: model(images, inputs, positions, None, **targets)[0]


def train(make):
    dist.init_process_group("nccl")
    mpu.initialize_model_parallel(2)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    model, forward = make()
    optimizer = torch.optim.SGD(model.cuda().parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        forward().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("make", [bert, t5, llava])
def test_it_trains_at_tp_2_as_on_one_rank(make):
    verdict = check_main(functools.partial(train, make), 2, corrections=True)
    assert verdict.outcome == "equal", str(verdict)


class Numbers:
    """A tokenizer."""

    bos, eod, vocab_size = None, 66, 67

    def tokenize(self, text):
        return list(map(int, text.split()))

    def detokenize(self, tokens):
        return " ".join(map(str, tokens))


def generate(folder, layout, legacy):
    from megatron.core.inference import contexts, engines
    from megatron.core.inference.model_inference_wrappers.gpt import gpt_inference_wrapper
    from megatron.core.inference.sampling_params import SamplingParams
    from megatron.core.inference.text_generation_controllers import text_generation_controller

    with ProcessGroupCollection.create(layout) as groups, groups.activate():
        (model,) = hf.from_pretrained(folder, wrap_with_ddp=False, progress=False)
        wrap, arguments = gpt_inference_wrapper.GPTInferenceWrapper, []
        if "inference_wrapper_config" in inspect.signature(wrap).parameters:
            from megatron.core.inference.model_inference_wrappers import inference_wrapper_config

            sizes = (32, torch.float32, 10**6, int(model.vocab_size), 2, 32)
            arguments.append(inference_wrapper_config.InferenceWrapperConfig(*sizes))
        wrapper = wrap(model, *arguments, contexts.StaticInferenceContext(2, 32))
        controller = text_generation_controller.TextGenerationController(wrapper, Numbers())
        engine = engines.StaticInferenceEngine(controller, legacy=legacy, buffer_size_gb=0.01)
        greedy = SamplingParams(top_k=1, num_tokens_to_generate=6)
        done = engine.generate(list(map(Numbers().detokenize, PROMPTS)), sampling_params=greedy)
        dist.barrier()
        return [torch.as_tensor(request.generated_tokens).tolist() for request in done]


@pytest.mark.parametrize(("layout", "legacy"), [(Layout(tp=2, pp=2), True), (Layout(), False)])
def test_the_static_engine_gives_the_greedy_tokens_of_transformers(layout, legacy, tmp_path):
    import transformers  # here, or each rank would import it

    torch.manual_seed(1)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 67}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    oracle = transformers.Qwen2ForCausalLM(
        transformers.Qwen2Config(**sizes, **heads, initializer_range=0.2)
    ).eval()
    oracle.save_pretrained(tmp_path)
    expected = [
        oracle.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, -6:].tolist()
        for prompt in PROMPTS
    ]
    found = run_ranks(generate, layout.world_size, tmp_path, layout, legacy)
    assert found == [expected] * layout.world_size
