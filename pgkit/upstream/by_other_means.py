"""The registry's entries for what pgkit changes with subclasses, hooks and attributes of its own.

They have no code here. They make docs/patches.md whole, and let `pgkit doctor` check their targets.
"""

from pgkit.upstream.patches import Patch, Scope, under

Patch(
    "collection_of_mpu",
    "glue",
    Scope.OBJECT,
    "Notes the collection of `from_mpu` on Megatron's scratch buffer, so that it ends with "
    "`destroy_model_parallel`.",
    uses=(".parallel_state:_GLOBAL_MEMORY_BUFFER",),
)
Patch(
    "converted_config",
    "glue",
    Scope.OBJECT,
    "Gives `convert_config` a subclass that keeps the Hugging Face config and YaRN's settings, "
    "and allows one expert for each token.",
    (".transformer:TransformerConfig.__post_init__",),
)
Patch(
    "own_layers",
    "glue",
    Scope.OBJECT,
    "Puts subclasses in `gpt_layer_spec`: an attention that takes packed sequences and context "
    "parallelism, torch's final norm, and the layers of a model's family.",
    (".transformer.dot_product_attention:DotProductAttention.forward",),
)
Patch(
    "lora_adapters",
    "glue",
    Scope.OBJECT,
    "Hangs each LoRA adapter on its layer, with forward hooks.",
)
Patch(
    "value_head",
    "glue",
    Scope.OBJECT,
    "Moves a value head inside `Float16Module`, gives an fp32 head fp32 inputs, and turns off the"
    " two methods that tie the output layer to the embedding.",
)
Patch(
    "router_buffers_in_fp32",
    "glue",
    Scope.OBJECT,
    "Keeps routers' buffers in fp32, since bf16 cannot count past 256.",
)
Patch(
    "decoder_hooks",
    "glue",
    Scope.OBJECT,
    "Adds forward hooks to the decoder for `register_pre_decoder_hook` and a witness, which also "
    "hooks the final norm and the model's output.",
    uses=(".transformer.transformer_block:TransformerBlock.set_input_tensor",),
)
Patch(
    "padding_mask_for_each_layer",
    "glue",
    Scope.STEP,
    "Hands each layer the padding mask, which block recompute forgets for the layers that it does"
    " not recompute.",
)
Patch(
    "restored_buffers",
    "glue",
    Scope.STEP,
    "Puts back a model's buffers after a step that was skipped, since a forward pass moves them.",
)
Patch(
    "declared_state",
    "glue",
    Scope.CALL,
    "Lends `sharded_state_dict` to the modules that Megatron would pass over, while a model's "
    "shards are listed.",
    uses=under(
        ".transformer.utils:", "sharded_state_dict_default", "make_sharded_tensors_for_checkpoint"
    ),
)
Patch(
    "search_for_views",
    "glue",
    Scope.CALL,
    "Lifts `gc.freeze()` for a moment if it hides views of a model's memory from an offload or a "
    "`WeightReceiver`.",
)
Patch(
    "one_collection",
    "speed",
    Scope.CALL,
    "Pauses the garbage collector while Megatron is imported.",
)
Patch(
    "verl_on_the_cpu",
    "emulation",
    Scope.PROCESS,
    "Sets verl's platform to the CPU when there is no GPU, and corrects the backend that verl "
    "then asks for.",
)
Patch(
    "verl_balances_prompts",
    "speed",
    Scope.PROCESS,
    "With `use_prefix_grouper`, has verl's `PPOTrainer` keep a prompt's answers on one replica of "
    "pgkit's engine, as its older trainers do.",
)
Patch(
    "verl_host_copies",
    "glue",
    Scope.OBJECT,
    "Notes the host's copy on DDP's offloaded buffers as `cpu_data`, where verl's asynchronous "
    "trainer looks.",
)
