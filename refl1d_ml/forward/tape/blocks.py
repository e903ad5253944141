"""Operations on sequences of values. `interpreter` describes blocks."""

from collections.abc import Sequence

from refl1d_ml.forward.tape import interpreter as opcodes
from refl1d_ml.forward.tape.block_kernels import SEGMENT_SIZE, compute_segment_means, convolve_block
from refl1d_ml.forward.tape.recorder import Tape, Value

# A piecewise cubic: the start of each segment in increasing order, and its coefficients in x - start. The first
# and the last segment are unbounded.
type Segments = list[tuple[Value, list[Value]]]


def gather(tape: Tape, values: Sequence[Value], indices: Sequence[Value]) -> list[Value]:
    """`values[index]` for each index. Unlike `select`, this ignores a NaN among the other values."""
    first = tape.record_block(values)[0].slot
    return [tape.record(opcodes.GATHER, first, tape.get_slot(index), len(values)) for index in indices]


def count_constant_ends(tape: Tape, values: Sequence[Value], tolerance: float) -> tuple[Value, Value]:
    """The number of leading values within `tolerance` of the first, and of trailing ones within that of the last."""
    block, limit = tape.record_block(values), tape.get_slot(tolerance)
    return (
        tape.record(opcodes.FIND, block[0].slot, limit, len(values), 1),
        tape.record(opcodes.FIND, block[-1].slot, limit, len(values), -1),
    )


def dot(tape: Tape, first: Sequence[Value], second: Sequence[Value]) -> Value:
    return tape.record(opcodes.DOT, tape.record_block(first)[0].slot, tape.record_block(second)[0].slot, len(first))


def convolve(tape: Tape, values: Sequence[Value], weights: Sequence[Value], is_clipped: bool = False) -> list[Value]:
    """`weights` are symmetric and of odd length. `values` are extended by their ends, after any clipping to [0, 1]."""
    return tape.record_kernel(convolve_block, values, weights, len(values), len(weights), is_clipped)


def evaluate_segments(tape: Tape, segments: Segments, positions: Sequence[Value]) -> list[Value]:
    first = tape.record_block(_flatten_segments(segments))[0].slot
    return [tape.record(opcodes.PIECEWISE, first, tape.get_slot(x), len(segments), SEGMENT_SIZE - 1) for x in positions]


def average_segments(tape: Tape, segments: Segments, count: int) -> list[Value]:
    """The means over `count` equal slices from 0 to 1."""
    return tape.record_kernel(compute_segment_means, _flatten_segments(segments), (), count, len(segments))


def _flatten_segments(segments: Segments) -> list[Value]:
    return [value for start, terms in segments for value in (start, *terms, *[0.0] * (SEGMENT_SIZE - 1 - len(terms)))]
