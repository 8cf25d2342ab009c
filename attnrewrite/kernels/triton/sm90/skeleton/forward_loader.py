"""The loader of the forward pass on Hopper; see `loader.py`.

It brings tiles in the order in which their slots become free. So each tile of values follows the keys of the next step,
even where that is the first step of another item, and the queries follow both unless their ring has spare slots.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...skeleton.constants import REVISIT
from ...skeleton.rows import corner
from ...skeleton.structures import KEY_SIDE
from .loader import advanced, announce, count_items, draw, fill_own, find_block, find_steps, stage, start_of_step
from .products import ROWS
from .rings import claim, fill
from .signals import read_number
from .state import Uses


@gluon.jit
def load_items(loads: gl.tuple, SIDE: gl.constexpr) -> None:
    Q, q_ring, streamed, rings, Counters, queue, work = loads
    KEYS: gl.constexpr = rings.k.buffers.shape[1]
    GROUPS: gl.constexpr = queue.answers.shape[0] // 2
    HAS_SPARE_SLOTS: gl.constexpr = q_ring.full.shape[0] > GROUPS
    fresh, items, zero = gl.program_id(0), count_items(work, SIDE), gl.to_tensor(0)
    turn, taken, uses, idle, answered, last_ticket = zero, zero, Uses(zero, zero), zero, zero - 1, zero - 1
    owed = corner(zero, zero, zero, find_block(zero, work, SIDE, GROUPS * ROWS).inputs, KEY_SIDE)  # the next values
    while idle < 2:
        slot, redo = claim(queue, turn), gl.to_tensor(False)
        if REVISIT:
            for n in gl.static_range(GROUPS):
                redo |= (answered >= 0) & (read_number(queue.answers.index(slot * GROUPS + n)) > 0)
        ticket = gl.where(redo, answered + 1, gl.where(fresh < items, 2 * fresh, -1))
        block = find_block(ticket, work, SIDE, GROUPS * ROWS)
        announce(queue, slot, ticket, block)
        if ticket >= 0:
            if HAS_SPARE_SLOTS:
                fill_own((Q,), (q_ring,), taken, block, SIDE, GROUPS)
            steps = find_steps(block, block.h, ticket, work, SIDE, GROUPS * ROWS, KEYS, 1)
            for step in range(steps.total):
                start = start_of_step(step, steps, KEYS)
                at = corner(block.b, block.h // work.group, start, block.inputs, KEY_SIDE)
                fill(rings.k, uses.steps + step, streamed.K, at, KEY_SIDE)
                if (step == steps.total - 1) & ~redo:  # while it would wait for a slot anyway
                    fresh = draw(Counters)
                if (step > 0) | (last_ticket >= 0):
                    fill(rings.v, uses.steps + step - 1, streamed.V, owed, KEY_SIDE)
                if not HAS_SPARE_SLOTS and step == 0:
                    fill_own((Q,), (q_ring,), taken, block, SIDE, GROUPS)
                stage(rings.staged, streamed.Staged, uses, step, steps, block, block.h, start, SIDE, GROUPS)
                owed = at
            taken, uses = taken + 1, advanced(uses, steps)
        elif last_ticket >= 0:
            fill(rings.v, uses.steps - 1, streamed.V, owed, KEY_SIDE)
        turn, answered, last_ticket, idle = turn + 1, last_ticket, ticket, gl.where(ticket < 0, idle + 1, 0)
