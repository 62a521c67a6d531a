"""A published model, from Hugging Face's layout in PyTorch to MaxText's in JAX, and back."""

import jax
import numpy as np
import torch
from transformers import AutoModelForCausalLM

import weft_orbax as weft
from tests.crossing import support
from tests.dcp.support import single_process
from tests.fixtures.arrays import abstract, assert_same, assert_shards, sharding
from weft_orbax import Rule

pytestmark = single_process

MODEL = "HuggingFaceTB/SmolLM2-135M"
REVISION = "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"


def per_layer(source, target, axes, **sizes):
    names = f"model.layers.{{n}}.{source}.weight", f"params.decoder.layers.{target}"
    return Rule(*names, axes, sizes={"n": 30, **sizes})


TO_MAXTEXT = weft.Mapping(
    [
        Rule("model.embed_tokens.weight", "params.token_embedder.embedding"),
        Rule("lm_head.weight", "params.token_embedder.embedding"),
        Rule("model.norm.weight", "params.decoder.decoder_norm.scale"),
        per_layer("input_layernorm", "pre_self_attention_layer_norm.scale", "e -> e n"),
        per_layer("post_attention_layernorm", "post_self_attention_layer_norm.scale", "e -> e n"),
        per_layer("self_attn.q_proj", "self_attention.query.kernel", "(h d) e -> e n h d", d=64),
        per_layer("self_attn.k_proj", "self_attention.key.kernel", "(h d) e -> e n h d", d=64),
        per_layer("self_attn.v_proj", "self_attention.value.kernel", "(h d) e -> e n h d", d=64),
        per_layer("self_attn.o_proj", "self_attention.out.kernel", "e (h d) -> h n d e", d=64),
        per_layer("mlp.gate_proj", "mlp.wi_0.kernel", "f e -> e n f"),
        per_layer("mlp.up_proj", "mlp.wi_1.kernel", "f e -> e n f"),
        per_layer("mlp.down_proj", "mlp.wo.kernel", "e f -> f n e"),
    ]
)


def to_maxtext_in_numpy(weights):
    def stacked(name, *shape):
        layers = [weights[f"model.layers.{n}.{name}.weight"].T for n in range(30)]
        return np.stack([w.reshape(shape or w.shape) for w in layers], axis=1)

    layers = {
        "pre_self_attention_layer_norm": {"scale": stacked("input_layernorm")},
        "post_self_attention_layer_norm": {"scale": stacked("post_attention_layernorm")},
        "self_attention": {
            "query": {"kernel": stacked("self_attn.q_proj", 576, 9, 64)},
            "key": {"kernel": stacked("self_attn.k_proj", 576, 3, 64)},
            "value": {"kernel": stacked("self_attn.v_proj", 576, 3, 64)},
            "out": {"kernel": stacked("self_attn.o_proj", 9, 64, 576)},
        },
        "mlp": {
            "wi_0": {"kernel": stacked("mlp.gate_proj")},
            "wi_1": {"kernel": stacked("mlp.up_proj")},
            "wo": {"kernel": stacked("mlp.down_proj")},
        },
    }
    decoder = {"layers": layers, "decoder_norm": {"scale": weights["model.norm.weight"]}}
    embedder = {"embedding": weights["model.embed_tokens.weight"]}
    return {"params": {"token_embedder": embedder, "decoder": decoder}}


def on_mesh(array):
    """Fully sharded on one mesh axis, and by head or last axis on the other."""
    axes = {(576, 30, 9, 64): ("a", None, "b"), (576, 30, 3, 64): ("a", None, "b")}
    axes[9, 30, 64, 576] = ("b", None, None, "a")
    spec = axes.get(array.shape, ("a", *[None] * (array.ndim - 2), "b")[: array.ndim])
    return abstract(array, sharding((2, 3), *spec))


def test_smollm_crosses_to_a_maxtext_layout_and_back(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(MODEL, revision=REVISION, dtype=torch.bfloat16)
    weights = {name: support.to_numpy(x) for name, x in model.state_dict().items()}
    support.torch_save(tmp_path / "torch", model.state_dict())

    expected = to_maxtext_in_numpy(weights)
    with weft.WeftCheckpointer() as checkpointer:
        target = jax.tree.map(on_mesh, expected)
        state = checkpointer.restore(tmp_path / "torch", target, mapping=TO_MAXTEXT)
        decoded = checkpointer.stats.raw_bytes
    jax.tree.map(assert_shards, state, expected)
    assert all(len(x.addressable_shards) == 6 for x in jax.tree.leaves(state))
    assert decoded <= 1.05 * sum(x.nbytes for x in jax.tree.leaves(expected))

    support.jax_save(tmp_path / "jax", state)
    blank = {name: torch.zeros_like(x) for name, x in model.state_dict().items()}
    support.torch_load(tmp_path / "jax", blank, mapping=TO_MAXTEXT.inverse())
    for name, tensor in blank.items():
        assert_same(support.to_numpy(tensor), weights[name])
