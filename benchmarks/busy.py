"""What a background save costs a busy main thread, and what that thread costs the save."""

import functools
import time

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from benchmarks import harness, rounds, smollm, workloads

NAMES = ("stock", "weft")


def spin(run):
    """Pure Python, which gives up the interpreter lock only when it is made to."""
    while run.is_saving_in_progress():
        for _ in range(200_000):
            pass


@jax.jit
def train_step(weights, batch):
    def loss(weights):
        return jnp.square(functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, batch)).mean()

    return [w - 0.01 * grad for w, grad in zip(weights, jax.grad(loss)(weights))]


def training_round(contender, state, steps=100):
    """The seconds that one save adds to a loop which outlasts it."""
    figures, batch = {}, workloads.normal((256, 512))
    weights = [jnp.asarray(workloads.normal((512, 512), seed=i)) for i in range(8)]

    def train():
        functools.reduce(
            lambda w, _: jax.block_until_ready(train_step(w, batch)), range(steps), weights
        )

    registry = rounds.REGISTRIES[contender]()
    with harness.scratch() as path, ocp.CheckpointManager(path, handler_registry=registry) as run:
        with harness.timed(figures, "alone"):
            train()
        start = time.perf_counter()
        run.save(1, args=ocp.args.StandardSave(state))
        train()
        run.wait_until_finished()
        return {"lost": time.perf_counter() - start - figures["alone"]}


def main():
    jax.config.update("jax_num_cpu_devices", 8)
    values, rows = smollm.published(), []
    for devices in (8, 1):
        state = workloads.on_devices(values, (devices,))
        spinning = functools.partial(
            rounds.manager_round, state=state, targets={}, values=values, meanwhile=spin
        )
        for label, figure, one_round in [
            ("save under pure Python, s", "save", spinning),
            ("lost by a training loop, s", "lost", functools.partial(training_round, state=state)),
        ]:
            results = harness.paired({who: functools.partial(one_round, who) for who in NAMES}, 3)
            medians = {who: harness.median(results, who, figure) for who in NAMES}
            ratio = harness.speedup(results, *NAMES, figure)
            rows.append({"SmolLM2 bf16": label, "devices": devices, **medians, "x stock": ratio})
    harness.report("busy", rows)


if __name__ == "__main__":
    main()
