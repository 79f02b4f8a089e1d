"""The loop that every thread runs: claim a work item, run its stage's kernels on it, repeat.

One word, the ticket, holds the open stage, the end of its items and the next unclaimed one, so a
single atomic addition claims an item. Whoever finishes a stage's last item opens the next stage.
Nobody waits for a thread that holds no item, so a sleeping or descheduled one stalls nothing.

With many rows, a stage's items are dealt out over a few such queues, in the order of their rows.
A thread empties its own queue first, so its rows stay in its caches from one stage to the next.
"""

from forwardpass.backends.cpu.kernels.streaming import MANY_ROWS
from forwardpass.backends.cpu.kernels.tile import PAIR_GRAIN, SEGMENT_WORDS, SEGMENTS_HEADER
from forwardpass.jit.control import Variable, call, loop, loop_while, when
from forwardpass.jit.instructions import relax
from forwardpass.jit.kernel import I64Pointer, Int, kernel
from forwardpass.jit.maths import minimum
from forwardpass.jit.pointers import Pointer, stack_array
from forwardpass.jit.types import BOOL, I64
from forwardpass.jit.values import Value, constant, select

# The words that the team shares, each on a cache line of its own.
_APART, MOST_QUEUES = 16, 4
UNFINISHED, RUNNING, PROGRAM, TICKETS = range(0, 4 * _APART, _APART)
BOARD_WORDS = TICKETS + MOST_QUEUES * _APART

# A program is a table of stages, ended by zeros. An item is a strip of a segment. A stage is:
#   segments, strips for few rows, strips for many rows, calls, number of calls, tapered
STAGE_WORDS = 6
# Each call's columns are cut into those strips, at multiples of its grain:
#   kernel, arguments, width, grain
CALL_WORDS = 4

_FIELD_BITS = 24  # a ticket is: stage, end of its items, next item
_FIELD = (1 << _FIELD_BITS) - 1
_SPINS = 2_000  # some tens of microseconds; after that, a waiting thread offers its core
_YIELDS = 5_000  # a few milliseconds; after that, a worker with no step in progress goes to sleep


class _Stage:
    def __init__(self, words: Pointer) -> None:
        self.words, self.segments = words, Pointer.at(words[0], I64)
        many = self.segments[1] >= self.segments[0] * MANY_ROWS
        self.coarse = many & (words[5] != 0)
        strips, count = select(many, words[2], words[1]), self.segments[0]
        # Many segments, such as experts, are work enough to share with fewer strips each.
        self.strips = select(words[5] != 0, (2 * strips + count) // (count + 1), strips)
        self.items = self.segments[0] * self.strips
        self.most_queues = select(many, count, 1)

    def _edge(self, strip: Value, grains: Value) -> Value:
        """Where a strip begins. Tapered strips get narrower, so that threads finish together."""
        count = self.strips
        weight = select(self.words[5] != 0, 2 * count - strip, count)
        return (2 * grains * strip * weight + count * count) // (2 * count * count)

    def run(self, item: Value, tile: Pointer) -> None:
        segment, strip = item // self.strips, item % self.strips
        tile[0] = (self.segments + (SEGMENTS_HEADER + segment * SEGMENT_WORDS)).address
        for index in loop(self.words[4]):
            words = Pointer.at(self.words[3], I64) + index * CALL_WORDS
            width, grain = words[2], select(self.coarse, PAIR_GRAIN, words[3])
            grains = (width + grain - 1) // grain
            first, end = (self._edge(strip + i, grains) * grain for i in (0, 1))
            with when(first < end):
                tile[1], tile[2] = first, minimum(end, width)
                call(words[0], Pointer.at(words[1]), tile)


def _stage_words(board: Pointer, number: Value) -> Pointer:
    return Pointer.at(board[PROGRAM], I64) + number * STAGE_WORDS


def _open(board: Pointer, first: Value, tile: Pointer, queues: Value) -> None:
    """Opens the next stage that is worth sharing, and runs the smaller ones before it alone."""
    number, alone = Variable(first), Variable(constant(1, BOOL))
    for _ in loop_while(lambda: alone.value):
        words = _stage_words(board, number.value)
        alone.value = exists = words[0] != 0
        with when(~exists):
            (board + RUNNING).atomic_store(0)
        with when(exists):
            stage = _Stage(words)
            items = stage.items
            with when(items == 1):
                stage.run(constant(0, I64), tile)
            with when(items > 1):
                board[UNFINISHED], alone.value = items, 0
                used = minimum(stage.most_queues, queues)  # so none is empty
                for queue in loop(used):
                    start, end = (items * (queue + i) // used for i in (0, 1))
                    ticket = (number.value << _FIELD_BITS | end) << _FIELD_BITS | start
                    (board + TICKETS + queue * _APART).atomic_store(ticket)
        number.value += 1


def _has_item(ticket: Value) -> Value:
    return (ticket & _FIELD) < (ticket >> _FIELD_BITS & _FIELD)


def _next_queue(board: Pointer, home: Value, queues: Value) -> Pointer:
    """The ticket of the first that has an item, from the thread's own on; or else of the last."""

    def ticket(turn: Value) -> Pointer:
        return board + TICKETS + select(turn < queues, turn, turn - queues) * _APART

    turn, last = Variable(home), home + queues - 1
    for _ in loop_while(lambda: (turn.value < last) & ~_has_item(ticket(turn.value).atomic_load())):
        turn.value += 1
    return ticket(turn.value)


@kernel
def work(
    board: I64Pointer, scratch: Int, home: Int, queues: Int, yield_core: Int, program: Int
) -> None:
    """With a `program`, starts it and returns when it is done. With 0, helps until long idle."""
    tile, idle = stack_array(I64, 4), Variable(0)
    tile[3] = scratch
    with when(program != 0):
        board[PROGRAM], board[RUNNING] = program, 1
        _open(board, constant(0, I64), tile, queues)
    patience = select(program != 0, 0, constant(_SPINS + _YIELDS, I64))
    for _ in loop_while(lambda: (idle.value < patience) | ((board + RUNNING).atomic_load() != 0)):
        idle.value += 1
        queue = _next_queue(board, home, queues)
        with when(_has_item(queue.atomic_load())):
            ticket, idle.value = queue.atomic_add(1), 0
            with when(_has_item(ticket)):
                number = (ticket >> 2 * _FIELD_BITS) & 0xFFFF
                _Stage(_stage_words(board, number)).run(ticket & _FIELD, tile)
                with when((board + UNFINISHED).atomic_add(-1) == 1):
                    _open(board, number + 1, tile, queues)
        with when(idle.value > 0):
            relax()
        with when(idle.value > _SPINS):
            call(yield_core)
