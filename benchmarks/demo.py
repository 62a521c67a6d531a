"""Trains a small model on 8 CPU devices, then saves and restores it beside stock Orbax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import harness, rounds, workloads

WIDTH, LAYERS = 1024, 12


def train(steps):
    optimizer = optax.adamw(1e-4)
    params = {f"layer{i}": workloads.normal((WIDTH, WIDTH), seed=i) for i in range(LAYERS)}
    state = workloads.on_devices({"params": params, "opt": optimizer.init(params)}, (8,))

    def loss(params, batch):
        hidden = functools.reduce(lambda x, w: x + jnp.tanh(x @ w), params.values(), batch)
        return jnp.square(hidden - jnp.roll(batch, 1, axis=1)).mean()

    @functools.partial(jax.jit, out_shardings=(jax.tree.map(lambda x: x.sharding, state), None))
    def step(state, batch):
        value, grads = jax.value_and_grad(loss)(state["params"], batch)
        updates, opt = optimizer.update(grads, state["opt"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, value

    for number in range(1, steps + 1):
        state, value = step(state, workloads.normal((32, WIDTH), seed=100 + number) * 50)
        print(f"step {number}: loss {value:.3f}")
    return state


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    state = train(5)
    values = jax.tree.map(np.asarray, state)
    targets = {
        "restore on a 2x4 mesh": workloads.on_devices(values, (2, 4), abstract=True),
        "restore on one device": workloads.on_devices(values, (1,), abstract=True),
    }
    names = ("stock", "weft")
    results = harness.paired(
        {
            who: functools.partial(rounds.manager_round, who, state, targets, values)
            for who in names
        },
        3,
    )
    labels = {"save": "save on 8 devices, s"} | {name: f"{name}, s" for name in targets}
    rows = [
        {f"{rounds.raw_bytes(values) / 1e6:.0f} MB of weights and Adam state": label}
        | {who: harness.median(results, who, figure) for who in names}
        | {"stock / weft": harness.speedup(results, *names, figure)}
        for figure, label in (labels | {"size": "size, as a share of raw"}).items()
    ]
    harness.report("demo", rows)
    print("Every restore matched the saved state bit for bit.")


if __name__ == "__main__":
    main()
