"""The sieve's buckets: filling them, and the products within each.

Lines are sorted in two levels. The first puts them in *groups*, by their directions of the first
list. A thread then takes one group, whose lines fit the processor's cache, and sorts it into
buckets by the directions of the second list. Both levels keep the order of the records.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gpuiris.backends.cpu import shorts as s
from gpuiris.backends.cpu import vectors as v
from gpuiris.backends.cpu.shorts import I32, SHORTS, emit_transposed
from gpuiris.backends.cpu.spectra import DIRECTION_MASK, LINE_BYTES, SIGN_WORDS, parts
from gpuiris.backends.cpu.vectors import BYTES, I64, REGISTER, WORDS, helper, kernel, primitive
from gpuiris.backends.spectra import (
    DIMENSIONS,
    DIRECTION_BITS,
    EMPTY_SLOT,
    OVERFULL,
    RANKS,
    SEARCHING,
)
from gpuiris.core.templates import Array

WIDTH_BITS = 3  # a group's entry is a line's number, and below it the number of its buckets there
MAX_LINES = 1 << 32 - WIDTH_BITS
TILE_BYTES = SIGN_WORDS * BYTES  # the signs of WORDS rows, a word of each to a register
AT_ONCE = 3  # probes' lines that pass over a bucket's rows together
AHEAD = 32  # lines that are on their way from memory
HELD_SURVIVORS = 512
SPECTRA_AHEAD = 4

assert RANKS < 1 << WIDTH_BITS


@kernel
def fill_groups(
    firsts: Array, states: Array, first_line: int, widths: Array, places: Array, entries: Array
) -> None:
    """Write each entry at its group's place, and advance that. With no `entries`, only advance."""
    versions, writing = firsts.shape[1], len(entries) > 0
    for record in range(len(states)):
        if states[record] != SEARCHING:
            continue
        tile, lane = record // SHORTS, record % SHORTS
        for version in range(versions):
            if firsts[tile, version, 0, lane] <= DIRECTION_MASK:  # the spectrum is zero
                continue
            entry = first_line + record * versions + version << WIDTH_BITS
            for rank in range(len(widths)):
                group = np.uint64(firsts[tile, version, rank, lane] & DIRECTION_MASK)
                place = places[group]
                places[group] = place + 1
                if writing:
                    entries[np.uint64(place)] = entry | widths[rank]
                    v.prefetch(v.address(entries) + 4 * place + 64)


@helper
def _sort_group(entries: Array, lines: int, starts: Array, seconds: Array, members: Array) -> None:
    """Bucket i is then the lines `members[starts[i] : starts[i + 1]]`. `seconds` is scratch."""
    count, mask = len(entries), (1 << WIDTH_BITS) - 1
    starts[:] = 0
    for index in range(count):
        later = entries[min(index + AHEAD, count - 1)] >> WIDTH_BITS
        v.prefetch(lines + later * LINE_BYTES)
        line = lines + (entries[index] >> WIDTH_BITS) * LINE_BYTES
        seconds[index] = v.load_word(line + 8 * SIGN_WORDS)
    filled = 0
    for index in range(count):
        directions, entry = seconds[index], entries[index]
        # Every rank is written, and those past the width are overwritten by the next entry's.
        for rank in range(RANKS):
            bucket = directions >> DIRECTION_BITS * rank & DIRECTION_MASK
            seconds[np.uint64(count + filled + rank)] = bucket << 32 | entry >> WIDTH_BITS
        filled += entry & mask
    listed = seconds[count : count + filled]
    for copy in listed:
        starts[np.uint64((copy >> 32) + 2)] += 1
    for bucket in range(2, len(starts)):
        starts[bucket] += starts[bucket - 1]
    for copy in listed:
        bucket = np.uint64((copy >> 32) + 1)
        members[np.uint64(starts[bucket])] = copy
        starts[bucket] += 1
    members[filled : filled + AHEAD + WORDS] = 0


@primitive(types.none, v.word, v.word, v.word)
def _gather_tile(builder: Any, lines: Any, members: Any, target: Any) -> None:
    """Lay out the lines whose numbers are the WORDS uint32 at `members` as one tile."""
    numbers = [v.emit_load(builder, builder.add(members, I64(4 * i)), I32) for i in range(WORDS)]
    offsets = [builder.mul(builder.zext(number, I64), I64(LINE_BYTES)) for number in numbers]
    for at in range(0, LINE_BYTES, BYTES):
        start = builder.add(lines, I64(at))
        square = [v.emit_load(builder, builder.add(start, offset)) for offset in offsets]
        for word, value in enumerate(emit_transposed(builder, square), at // 8):
            if word < SIGN_WORDS:
                v.emit_store(builder, builder.add(target, I64(word * BYTES)), value)


@primitive(v.vector, v.word, v.word)
def _differing(builder: Any, tile: Any, line: Any) -> Any:
    """For each row of the tile, how many of its signs differ from the line's.

    Full adders reduce the seven words to one of sums and three of carries, so that only four are
    counted. A line holds the running XOR in its even words, which makes each sum one operation.
    """

    def differences(word: int) -> Any:
        signs = v.emit_splat(builder, v.emit_load(builder, builder.add(line, I64(8 * word)), I64))
        return builder.xor(signs, v.emit_load(builder, builder.add(tile, I64(word * BYTES))))

    def ones(bits: Any) -> Any:
        return v.emit_call(builder, f"llvm.ctpop.v{WORDS}i64", REGISTER, bits)

    sums, twos = differences(0), REGISTER(None)
    for word in range(1, SIGN_WORDS, 2):
        next_sums = differences(word + 1)
        carries = v.emit_carry(builder, differences(word), sums, next_sums)
        sums, twos = next_sums, builder.add(twos, ones(carries))
    return builder.add(builder.add(twos, twos), ones(sums))


@primitive(v.word, v.vector, v.word)
def _at_most(builder: Any, counts: Any, most: Any) -> Any:
    """A bit for each of the `counts`."""
    close = builder.icmp_signed("<=", counts, v.emit_splat(builder, most))
    return builder.zext(builder.bitcast(close, ir.IntType(WORDS)), I64)


@helper
def _next_close(tile: int, stop: int, a: int, b: int, c: int, most: int) -> tuple[int, int]:
    """The first tile that has a row close to one of three lines, and a bit for each such pair.

    Nothing is written here, so the compiler keeps the lines in registers.
    """
    while tile < stop:
        of_a, of_b, of_c = _differing(tile, a), _differing(tile, b), _differing(tile, c)
        if _at_most(s.smaller(s.smaller(of_a, of_b), of_c), most):
            close = _at_most(of_a, most), _at_most(of_b, most), _at_most(of_c, most)
            return tile, close[0] | close[1] << WORDS | close[2] << 2 * WORDS
        tile += TILE_BYTES
    return tile, 0


@primitive(v.word, v.word, v.word)
def _claim(builder: Any, address: Any, value: Any) -> Any:
    """Atomically write an int32 to a slot if it is empty. Returns what the slot held."""
    slot = builder.inttoptr(address, I32.as_pointer())
    outcome = builder.cmpxchg(slot, I32(EMPTY_SLOT), builder.trunc(value, I32), "monotonic")
    return builder.sext(builder.extract_value(outcome, 0), I64)


@helper
def _is_held(slots: Array, probe: int, record: int) -> bool:
    """A record takes the first empty slot from its own number on."""
    size = slots.shape[1]
    for step in range(size):
        held = slots[probe, record + step & size - 1]
        if held in (record, EMPTY_SLOT):
            return bool(held == record)
    return False


@helper
def _hold(slots: Array, states: Array, probe: int, record: int) -> None:
    size = slots.shape[1]
    for step in range(size):
        slot = v.address(slots) + 4 * (probe * size + (record + step & size - 1))
        if _claim(slot, record) in (record, EMPTY_SLOT):
            return
    states[probe] = OVERFULL


@helper
def _correlation(probe: int, row: int, turn: int) -> int:
    total = 0
    for at in range(0, DIMENSIONS, BYTES):
        (a, b), (c, d) = parts(v.load(probe + at)), parts(v.load(row + at))
        cos, sin = parts(v.load(turn + at))
        real = s.add(s.multiply(a, c), s.multiply(b, d))
        less_imaginary = s.subtract(s.multiply(a, d), s.multiply(b, c))
        total += s.dot(real, cos, less_imaginary, sin)
    return total


Side = tuple[Array, Array, Array, Array]  # spectra, lines, the groups' entries, and their starts
Held = tuple[Array, Array, int]  # the probes' slots and states, and what row 0 is held as


@helper
def _drop_known(survivors: Array, held: Held) -> Array:
    """A true match comes back in most rounds, and its spectra need not be read again."""
    slots, states, first = held
    count = 0
    for index in range(len(survivors)):
        probe, row, turn = survivors[index, 0], survivors[index, 1], survivors[index, 2]
        if states[probe] == SEARCHING and not _is_held(slots, probe, first + row):
            survivors[count, 0], survivors[count, 1], survivors[count, 2] = probe, row, turn
            count += 1
    return survivors[:count]


@helper
def _confirm(
    survivors: Array, probes: Array, rows: Array, turns: Array, least: int, held: Held
) -> None:
    """Hold those `survivors`, each a probe, a row and a turn, whose spectra correlate."""
    slots, states, first = held
    unknown = _drop_known(survivors, held)
    for index in range(len(unknown)):
        later = min(index + SPECTRA_AHEAD, len(unknown) - 1)
        for at in range(0, DIMENSIONS, 64):
            v.prefetch(v.address(probes) + unknown[later, 0] * DIMENSIONS + at)
            v.prefetch(v.address(rows) + unknown[later, 1] * DIMENSIONS + at)
        probe, row, turn = unknown[index, 0], unknown[index, 1], unknown[index, 2]
        spectra = v.address(probes) + probe * DIMENSIONS, v.address(rows) + row * DIMENSIONS
        if _correlation(*spectra, v.address(turns) + turn * DIMENSIONS) >= least:
            _hold(slots, states, probe, first + row)


@kernel
def search_groups(
    groups: Array,
    probe_side: Side,
    row_side: Side,
    lead: int,
    rule: tuple[int, int, Array],
    held: Held,
    scratch: tuple[Array, Array, Array, Array],
) -> None:
    """Hold the candidates in the buckets of `groups`. Probe i meets the rows below `lead` + i.

    `scratch` is as `new_scratch` makes it.
    """
    probe_spectra, probe_lines, probe_entries, probe_groups = probe_side
    row_spectra, row_lines, row_entries, row_groups = row_side
    (most_differing, least, turns), (slots, _, first) = rule, held
    seconds, probe_members, row_members, tiles = scratch
    probe_versions, row_versions = probe_lines.shape[1], row_lines.shape[1]
    probe_base, row_base, tile_base = v.address(probe_lines), v.address(row_lines), v.address(tiles)
    probe_starts, row_starts = np.empty((2, len(probe_groups) + 1), np.int64)
    survivors, count = np.empty((HELD_SURVIVORS + AT_ONCE * WORDS, 3), np.int64), 0
    for group in groups:
        entries = row_entries[row_groups[group] : row_groups[group + 1]]
        _sort_group(entries, row_base, row_starts, seconds, row_members)
        entries = probe_entries[probe_groups[group] : probe_groups[group + 1]]
        _sort_group(entries, probe_base, probe_starts, seconds, probe_members)
        for bucket in range(len(probe_groups) - 1):
            first_row, rows = row_starts[bucket], row_starts[bucket + 1] - row_starts[bucket]
            last, gathered = probe_starts[bucket + 1] - 1, 0
            for at in range(probe_starts[bucket], last + 1, AT_ONCE):
                for later in range(at + AHEAD - AT_ONCE, at + AHEAD):
                    v.prefetch(probe_base + np.int64(probe_members[np.uint64(later)]) * LINE_BYTES)
                a = np.int64(probe_members[np.uint64(at)])
                b = np.int64(probe_members[np.uint64(min(at + 1, last))])
                c = np.int64(probe_members[np.uint64(min(at + 2, last))])
                # Rows are gathered as the probes, which come in order, get to meet them.
                stop_line = (np.uint32(c) // np.uint32(probe_versions) + lead) * row_versions
                while gathered < rows and row_members[first_row + gathered] < stop_line:
                    here = first_row + gathered
                    for later in range(here + AHEAD, here + AHEAD + WORDS):
                        v.prefetch(row_base + np.int64(row_members[np.uint64(later)]) * LINE_BYTES)
                    target = tile_base + gathered // WORDS * TILE_BYTES
                    _gather_tile(row_base, v.address(row_members) + 4 * here, target)
                    gathered += WORDS
                tile, stop = tile_base, tile_base + gathered // WORDS * TILE_BYTES
                lines = (
                    probe_base + a * LINE_BYTES,
                    probe_base + b * LINE_BYTES,
                    probe_base + c * LINE_BYTES,
                )
                while tile < stop:
                    tile, close = _next_close(tile, stop, *lines, most_differing)
                    while close:
                        bit = v.trailing_zeros(close)
                        close &= close - 1
                        member = (tile - tile_base) // TILE_BYTES * WORDS + bit % WORDS
                        line = np.int64(probe_members[min(at + bit // WORDS, last)])
                        probe, probe_version = divmod(line, probe_versions)
                        row, row_version = divmod(row_members[first_row + member], row_versions)
                        if member < rows and row < lead + probe:
                            survivors[count, 0], survivors[count, 1] = probe, row
                            survivors[count, 2] = probe_version * row_versions + row_version
                            slot = probe * slots.shape[1] + (first + row & slots.shape[1] - 1)
                            v.prefetch(v.address(slots) + 4 * slot)
                            count += 1
                    if count >= HELD_SURVIVORS:
                        _confirm(survivors[:count], probe_spectra, row_spectra, turns, least, held)
                        count = 0
                    tile += TILE_BYTES
    _confirm(survivors[:count], probe_spectra, row_spectra, turns, least, held)


def new_scratch(entries: int) -> tuple[Array, Array, Array, Array]:
    """For groups of up to so many `entries` on either side. Most of it is never touched."""
    members = (np.empty(RANKS * entries + AHEAD + WORDS, np.uint32) for _ in range(2))
    tiles = v.aligned(((entries // WORDS + 1) * TILE_BYTES,), np.uint8)
    return np.empty((RANKS + 1) * entries + RANKS, np.int64), next(members), next(members), tiles
