"""A simulated save of a 405B-parameter model with Adam state from 1,024 hosts of 8 devices.

The root and the index parts are real. The packs that they name are not written.
"""

import collections
import os
import tracemalloc

import numpy as np

from benchmarks import harness
from weft_orbax.core import envelope, geometry, index, manifest, names, placement
from weft_orbax.core.commit import Destination, Receipt, commit
from weft_orbax.core.leaves import ArrayInfo
from weft_orbax.core.options import Options
from weft_orbax.core.plan import make_plan
from weft_orbax.core.read import Reader
from weft_orbax.core.stats import Meter
from weft_orbax.core.tree import Key
from weft_orbax.storage.local import LocalFolder

HOSTS, DEVICES = 1024, 8
WIDTH, HIDDEN, KV, VOCABULARY, LAYERS = 16384, 53248, 1024, 128256, 126


def shapes():
    """Llama 3.1 405B with a leaf for each layer's weights. The split axis comes first."""
    layer = {"q": WIDTH, "k": KV, "v": KV, "o": WIDTH, "gate": HIDDEN, "up": HIDDEN, "down": HIDDEN}
    model = {"embed": (WIDTH, VOCABULARY), "head": (WIDTH, VOCABULARY), "norm": (WIDTH,)}
    for number in range(LAYERS):
        model |= {f"{number}/{name}": (WIDTH, columns) for name, columns in layer.items()}
        model |= {f"{number}/norm{i}": (WIDTH,) for i in (1, 2)}
    return {f"{kind}/{name}": s for kind in ("params", "mu", "nu") for name, s in model.items()}


def box(shape, mesh, device):
    """Matrices are split over an (fsdp, tensor) mesh, and vectors are replicated."""
    if len(shape) == 1:
        return geometry.whole(shape)
    place = divmod(device, mesh[1])
    return tuple((n * i // ways, n * (i + 1) // ways) for n, ways, i in zip(shape, mesh, place))


def host_boxes(shape, mesh, host):
    return {box(shape, mesh, host * DEVICES + device) for device in range(DEVICES)}


def plan_save():
    held = {
        shape: placement.place(
            shape, [(box(shape, (HOSTS, 8), d), d // DEVICES) for d in range(HOSTS * DEVICES)], ""
        )
        for shape in set(shapes().values())
    }
    leaves = [(ArrayInfo((Key("dict", n),), "float32", s), held[s]) for n, s in shapes().items()]
    return make_plan(leaves, HOSTS, Options(), "")


def write_part(to, plan, host):
    """The part that the host would write, with made-up ids and locations."""
    by_layout = {}
    for leaf, entry in enumerate(plan.root.leaves):
        by_layout.setdefault(entry.layout, []).append(leaf)
    keys = []
    for layout, leaves in by_layout.items():
        boxes = host_boxes(plan.root.layouts[layout].shape, (HOSTS, 8), host)
        if host in plan.root.layouts[layout].owner_grid:
            numbers = [tile.number for b in boxes for tile in plan.tiles(leaves[0], b, host)]
            keys.append(index.tile_key(np.array(leaves)[:, None], np.array(numbers)).ravel())
    records = np.zeros(sum(map(len, keys)), index.RECORD)
    records["key"], records["length"] = np.sort(np.concatenate(keys)), 200_000
    records["id"] = np.frombuffer(np.random.default_rng(host).bytes(32 * len(records)), "V32")
    records["pack"], slot = np.divmod(np.arange(len(records)), 160)
    records["offset"] = slot * 200_000
    packs = [(os.urandom(16).hex(), 32_000_000) for _ in range(records["pack"][-1] + 1)]
    content = envelope.seal(index.Part(plan.root.save, host, packs, records.tobytes(), b""), "")
    to.folder.replace(names.part_file(plan.root.save, host), content, durable=False)
    entry = manifest.PartEntry(len(content), envelope.checksum(content))
    return Receipt(plan.root.save, host, entry, len(records), names.new_id())


def plan_restore(folder, mesh, host):
    reader = Reader(folder, Options())
    boxes = {shape: host_boxes(shape, mesh, host) for shape in set(shapes().values())}
    return reader.plan([(a, b, None) for a in reader.leaves for b in boxes[a.shape]], Meter())


def measure(name, action):
    """Runs it twice, since tracing memory slows it down."""
    requests, figures = collections.Counter(), {}
    originals = {
        method: getattr(LocalFolder, method) for method in ("read", "stat", "replace", "list")
    }

    def counting(method):
        return lambda *a, **k: requests.update([method]) or originals[method](*a, **k)

    for method in originals:
        setattr(LocalFolder, method, counting(method))
    with harness.timed(figures, "seconds"):
        result = action()
    for method, original in originals.items():
        setattr(LocalFolder, method, original)
    tracemalloc.start()
    action()
    figures["peak MB"] = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    counts = ", ".join(f"{count} {method}" for method, count in requests.items())
    return result, {"step": name, **figures, "requests": counts or "none"}


def main():
    with harness.scratch() as path:
        to = Destination(path, Options())
        plan, planning = measure("plan the save, on each host", plan_save)
        receipts = [write_part(to, plan, host) for host in range(HOSTS)]
        rows = [planning, measure("commit", lambda: commit(to, plan, receipts, Meter()))[1]]
        for mesh in [(1024, 8), (512, 16), (256, 8)]:
            name = f"plan one host's restore on {mesh[0]}x{mesh[1]}"
            rows.append(measure(name, lambda mesh=mesh: len(plan_restore(to.folder, mesh, 77)))[1])
        harness.report("scale", rows)
        tiles, root = sum(r.tiles for r in receipts), (path / names.ROOT).stat().st_size
        print(f"{len(plan.root.leaves)} arrays, {tiles} tiles, a root of {root / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
