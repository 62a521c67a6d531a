"""Reading each replicated box on one rank, and sending it to the others that hold it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from blake3 import blake3

from weft_orbax.core import geometry, placement
from weft_orbax.core.geometry import Box
from weft_orbax.core.placement import Placement
from weft_orbax.dcp import fill, tensors
from weft_orbax.dcp.fill import Target
from weft_orbax.errors import AbortedError, MismatchError

Piece = tuple[str, Box]
"""An array's name, and a box of it."""
Team = tuple[int, ...]
"""The ranks that want the same pieces."""
Duties = dict[Team, dict[int, list[Piece]]]
"""For each of a rank's teams, the pieces that each member reads."""


def assign(wanted: Sequence[Sequence[Piece]], itemsizes: Mapping[str, int]) -> list[Duties]:
    """Each rank's duties, from the pieces that each rank wants."""
    holders: dict[Piece, list[int]] = {}
    for rank, pieces in enumerate(wanted):
        for piece in dict.fromkeys(pieces):
            holders.setdefault(piece, []).append(rank)
    shared = {piece: tuple(ranks) for piece, ranks in holders.items() if len(ranks) > 1}
    arrays = [
        (Placement(geometry.whole(geometry.shape_of(box)), np.array([team])), itemsizes[name])
        for (name, box), team in shared.items()
    ]
    teams: Duties = {}
    for (piece, team), (reader,) in zip(shared.items(), placement.balance(arrays, len(wanted))):
        teams.setdefault(team, {}).setdefault(int(reader), []).append(piece)
    duties: list[Duties] = [{} for _ in wanted]
    # All ranks take their teams in one order, so none waits for a rank that is waiting for it.
    for team, pieces_of in teams.items():
        for rank in team:
            duties[rank][team] = pieces_of
    return duties


@contextlib.contextmanager
def in_step(group: dist.ProcessGroup, where: str) -> Iterator[None]:
    """Ends on all ranks together, and raises on all if it raised on one."""
    failed = torch.ones(1, device=_transport(group))
    try:
        yield
        failed.zero_()
    finally:
        dist.all_reduce(failed, group=group)
    if failed.item():
        raise AbortedError(f"{where}: another rank failed to read its share of the replicas")


def split(
    targets: Sequence[Target], duties: Duties, rank: int
) -> tuple[list[Target], dict[Piece, Target]]:
    """The targets that this rank must read, and one for each piece that it sends or receives."""
    readers = {
        piece: reader
        for pieces_of in duties.values()
        for reader, pieces in pieces_of.items()
        for piece in pieces
    }
    own: list[Target] = []
    shared: dict[Piece, Target] = {}
    for target in targets:
        piece = (target.array.name, target.box)
        first = piece in readers and shared.setdefault(piece, target) is target
        if not first or readers[piece] == rank:
            own.append(target)
    return own, shared


def exchange(
    shared: dict[Piece, Target], duties: Duties, group: dist.ProcessGroup, size: int, where: str
) -> None:
    """Sends what this rank read and receives the rest, about `size` bytes at a time."""
    _check_dtypes(shared, duties, group, where)
    rank, device = dist.get_rank(group), _transport(group)
    for team, pieces_of in duties.items():
        turns = [
            fill.windows([shared[piece] for piece in pieces], max(size // len(pieces_of), 64))
            for pieces in pieces_of.values()
        ]
        for turn in itertools.zip_longest(*turns):
            transfers: list[tuple[Callable[..., object], torch.Tensor, int]] = []
            arriving = []
            for reader, window in zip(pieces_of, turn):
                if window is None:
                    continue
                parts = [target.tensor for target in window]
                length = sum(map(tensors.padded_size, parts))
                room = torch.zeros(length, dtype=torch.uint8, device=device)
                pairs = list(zip(parts, tensors.carve(room, parts)))
                if reader == rank:
                    for part, packed in pairs:
                        tensors.copy(packed, part)
                    transfers += [(dist.isend, room, peer) for peer in team if peer != rank]
                else:
                    transfers.append((dist.irecv, room, reader))
                    arriving += pairs
            operations = [
                dist.P2POp(verb, room, dist.get_global_rank(group, peer), group)
                for verb, room, peer in transfers
            ]
            for work in dist.batch_isend_irecv(operations):
                work.wait()
            for part, packed in arriving:
                tensors.copy(part, packed)


def _check_dtypes(
    shared: dict[Piece, Target], duties: Duties, group: dist.ProcessGroup, where: str
) -> None:
    """Pieces travel in their target's dtype, so a team that disagrees would mix up their bits."""
    own = {}
    for team, pieces_of in duties.items():
        dtypes = [shared[piece].tensor.dtype for pieces in pieces_of.values() for piece in pieces]
        own[hash(team)] = blake3(str(dtypes).encode()).digest()
    gathered: list[dict[int, bytes]] = [{}] * dist.get_world_size(group)
    dist.all_gather_object(gathered, own, group=group)
    seen: dict[int, bytes] = {}
    if any(seen.setdefault(k, digest) != digest for each in gathered for k, digest in each.items()):
        raise MismatchError(
            f"{where}: the ranks load a replicated tensor into different dtypes; "
            "drop spread_replicas to do that"
        )


def _transport(group: dist.ProcessGroup) -> torch.device:
    backends = dist.get_backend_config(group)
    if "nccl" in backends and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
