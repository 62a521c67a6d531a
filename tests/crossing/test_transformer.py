"""One small transformer, written in each framework's own style, with one mapping between them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import weft_orbax as weft
from tests.crossing import support
from tests.dcp.support import fails, single_process
from tests.fixtures.arrays import abstract, put, sharding
from weft_orbax import Rule

pytestmark = single_process

VOCAB, WIDTH, HEADS, HEAD, HIDDEN, LAYERS = 50, 32, 4, 8, 48, 3
TOKENS = np.random.default_rng(0).integers(0, VOCAB, (2, 10))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, bias=False, batch_first=True)
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        h, future = self.norm(x), torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
        x = x + self.attention(h, h, h, attn_mask=future)[0]
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


class Transformer(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(*[Block() for _ in range(LAYERS)])
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.2, generator=generator)

    def logits(self):
        return self.head(self.blocks(self.embed(torch.from_numpy(TOKENS)))).detach().numpy()


@jax.jit
def jax_logits(params):
    def block(x, p):
        h = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * (1 + p["scale"])
        q, k, v = (jnp.einsum("bte,ehd->bthd", h, p[name]) for name in "qkv")
        heads = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + jnp.einsum("bthd,hde->bte", heads, p["out"])
        return x + (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"], None

    with jax.default_matmul_precision("highest"):
        x, _ = jax.lax.scan(block, params["embedding"][TOKENS], params["layers"])
        return x @ params["embedding"].T


def jax_params():
    rng = np.random.default_rng(1)

    def normal(*shape, spec):
        return put(rng.normal(0, 0.2, shape).astype(np.float32), sharding((2, 4), *spec))

    layers = {name: normal(LAYERS, WIDTH, HEADS, HEAD, spec=(None, "a", "b")) for name in "qkv"}
    layers |= {n: normal(LAYERS, WIDTH, HIDDEN, spec=(None, "a", "b")) for n in ("gate", "up")}
    layers["out"] = normal(LAYERS, HEADS, HEAD, WIDTH, spec=(None, "b", "a"))
    layers["down"] = normal(LAYERS, HIDDEN, WIDTH, spec=(None, "b", "a"))
    layers["scale"] = normal(LAYERS, WIDTH, spec=())
    return {"embedding": normal(VOCAB, WIDTH, spec=("a", "b")), "layers": layers}


def jax_target():
    return jax.tree.map(lambda x: abstract(x, x.sharding), jax_params())


TO_JAX = weft.Mapping(
    [
        Rule("embed.weight", "embedding"),
        Rule("head.weight", "embedding"),
        Rule(
            "blocks.{n}.norm.weight",
            "layers.scale",
            "e -> n e",
            function=lambda weight: weight - 1,
            undo=lambda scale: scale + 1,
        ),
        Rule(
            "blocks.{n}.attention.in_proj_weight",
            ["layers.q", "layers.k", "layers.v"],
            "(h d) e -> n e h d",
            sizes={"d": HEAD},
            along=2,
        ),
        Rule(
            "blocks.{n}.attention.out_proj.weight",
            "layers.out",
            "e (h d) -> n h d e",
            sizes={"d": HEAD},
        ),
        Rule("blocks.{n}.gate_up.weight", ["layers.gate", "layers.up"], "f e -> n e f", along=2),
        Rule("blocks.{n}.down.weight", "layers.down", "e f -> n f e"),
    ]
)


def test_torch_weights_give_the_same_logits_in_jax(tmp_path):
    model = Transformer(seed=0)
    support.torch_save(tmp_path, model.state_dict())
    params = support.jax_restore(tmp_path, jax_target(), mapping=TO_JAX)
    np.testing.assert_allclose(jax_logits(params), model.logits(), rtol=1e-4, atol=1e-4)


def test_jax_weights_give_the_same_logits_in_torch(tmp_path):
    params, model = jax_params(), Transformer(seed=0)
    assert not np.allclose(model.logits(), jax_logits(params), atol=0.1)
    support.jax_save(tmp_path / "step", params)
    support.torch_load(tmp_path / "step", model.state_dict(), mapping=TO_JAX.inverse())
    np.testing.assert_allclose(model.logits(), jax_logits(params), rtol=1e-4, atol=1e-4)


def test_jax_refuses_an_unused_part_unless_partial_and_an_unfilled_leaf(tmp_path):
    model, target = Transformer(seed=0), jax_target()
    support.torch_save(tmp_path, model.state_dict())
    with pytest.raises(weft.MismatchError, match="bias: in the target, but not saved"):
        support.jax_restore(tmp_path, target | {"bias": np.zeros(3)}, mapping=TO_JAX)
    del target["layers"]["up"]
    with pytest.raises(weft.MismatchError, match=r"layers.up: saved as float32\[3, 32, 48\]"):
        support.jax_restore(tmp_path, target, mapping=TO_JAX)
    params = support.jax_restore(tmp_path, target, mapping=TO_JAX, partial_restore=True)
    gate = model.blocks[2].gate_up.weight[:HIDDEN].T
    np.testing.assert_array_equal(params["layers"]["gate"][2], support.to_numpy(gate))


def test_torch_refuses_an_unused_layer_unless_partial_and_an_unfilled_leaf(tmp_path):
    params, path, mapping = jax_params(), tmp_path / "step", TO_JAX.inverse()
    support.jax_save(path, params)
    state = Transformer(seed=0).state_dict()
    with fails(RuntimeError, "Missing key .* bias"):
        support.torch_load(path, state | {"bias": torch.zeros(3)}, mapping=mapping)
    del state["blocks.2.down.weight"]
    with fails(weft.MismatchError, r"blocks.2.down.weight: saved as float32\[32, 48"):
        support.torch_load(path, state, mapping=mapping)
    support.torch_load(path, state, mapping=mapping, partial=True)
    np.testing.assert_array_equal(state["blocks.1.down.weight"], params["layers"]["down"][1].T)
