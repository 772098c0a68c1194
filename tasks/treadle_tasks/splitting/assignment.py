"""Which split each sample is in."""

import numpy as np

from treadle_tasks.data import Array, Role
from treadle_tasks.data.hashing import mix
from treadle_tasks.params import Split


def assign(
    given: Array,
    options: Split,
    identity: Array,
    group: Array | None = None,
    time: Array | None = None,
) -> Array:
    """A role for each sample. `given` holds the source's own, which are respected."""
    key = identity if group is None else group
    is_open = given == Role.TRAIN
    shares = {
        role: 0.0 if (given == role).any() else share
        for role, share in ((Role.VALIDATION, options.validation), (Role.TEST, options.test))
    }
    roles = given.copy()
    if time is None:
        roles[is_open] = by_hash(key[is_open], shares, options.seed)
    else:
        roles[is_open] = _by_time(time[is_open], shares)
    # A sample that a source has in two of its splits counts only in the later one.
    for role in (Role.VALIDATION, Role.TEST):
        if not shares[role]:
            roles[(given < role) & np.isin(key, key[given == role])] = Role.LEFT_OUT
    # So do equal inputs in groups of different splits. Joining those groups would move old samples.
    for role in (Role.TEST, Role.VALIDATION) if group is not None else ():
        roles[(roles < role) & np.isin(identity, identity[roles == role])] = Role.LEFT_OUT
    return roles


def by_hash(key: Array, shares: dict[Role, float], seed: int) -> Array:
    """Each key has a fixed place in [0, 1). The splits grow from opposite ends of it."""
    place = (mix(key, f"split {seed}") >> np.uint64(11)) / 2.0**53
    chosen = [place < shares[Role.TEST], place >= 1 - shares[Role.VALIDATION]]
    return np.select(chosen, [Role.TEST, Role.VALIDATION], Role.TRAIN)


def _by_time(time: Array, shares: dict[Role, float]) -> Array:
    """The latest samples are for testing and those before for validation. Ties stay together."""
    roles = np.full(len(time), Role.TRAIN)
    earlier = np.sort(time)
    for role in (Role.TEST, Role.VALIDATION):
        if shares[role] and len(earlier):
            count = min(len(earlier), max(1, round(shares[role] * len(time))))
            roles[(time >= earlier[-count]) & (roles == Role.TRAIN)] = role
            earlier = earlier[: np.searchsorted(earlier, earlier[-count])]
    return roles
