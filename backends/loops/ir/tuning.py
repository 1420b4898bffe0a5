"""The thresholds and sizes that decide only speed, for each kind of target. `benchmarks/tuning.py` refits them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """The defaults are where timings crossed on a Zen 3 processor, with AVX2."""

    # Unrolling small loop nests. The limits on ops count each element.
    always_unrolled: int = 8  # elements
    unrolled_size: int = 128
    unrolled_ops: int = 4096
    shuffle_ops: int = 16  # what an operand with strides or lookups counts for, outside any sequential loop
    scalar_size: int = 4  # elements, up to which plain arithmetic on stacked scalars stays in scalars
    written_out_functions: int = 100  # in a kernel. With more, unrolled nests call one copy of each.
    short_row: int = 64  # elements, up to which plain arithmetic may go row by row
    row_lanes: int = 4  # in a vector along such a row, if its length is not known
    few_rows: int = 64  # up to which any work does
    specialized_length: int = 16  # up to which a sequential loop is compiled for the lengths that it is called with

    # Linear algebra, up to which it runs in loops of our own
    small_product: int = 128  # multiplications
    small_triangle: int = 48  # rows
    small_lu: int = 12

    # Unrolling tall matrices
    max_columns: int = 16
    min_rows: int = 33  # more than `max_columns`, so that only one axis of a matrix is short
    wide_columns: int = 7  # from here, a two-dimensional loop reduces as fast
    max_unrolled_ops: int = 700
    function_ops: int = 8  # what an elementary function counts for
    # Multiplications in one row of a float64 product, up to which it beats BLAS. Only a constant needs no packing.
    vector_products: int = 0
    matrix_products: int = 96
    constant_vector_products: int = 8
    constant_matrix_products: int = 96
    max_shared_vectors: int = 12  # up to which a larger matrix's products with each share its tiles
    max_tiled_row: int = 512  # elements. A matrix with longer rows goes to BLAS,
    cached_matrix: int = 2**18  # if it has no more elements than this

    min_fixed: int = 256  # rows of constant data, or elements of shared data, from which they are prepared once
    max_verified_row: int = 128  # bytes in a row of shared data, up to which sorting it repays checking it in each call
    min_shared_work: int = 3_000_000  # operations in a loop, from which threads repay waking them
    min_openmp_work: int = 500_000  # the same for threads that spin while they wait, as Torch's do

    # A later loop nest computes a value again, instead of loading it, if that takes so few cheap ops and loads.
    max_recomputed_ops: int = 3
    max_recomputed_loads: int = 2

    # Tiles
    tile_size: int = 2048  # elements. A few such arrays should fit the first or second cache.
    long_axis: int = 32  # a power of two. From here, starting a segment costs less than copying strided operands.
    min_block: int = 128  # a tile's least length along the lanes
    tall_tile: int = 128  # with more elements than this across the lanes, a tile outgrows the cache anyway,
    min_tall_block: int = 512  # and so is made long enough for memory to stream
    max_prefetched: int = 6  # arrays, up to which a tile loop fetches their next tile while it computes

    # A vector is several registers, since polynomials are chains of dependent operations and the processor needs
    # independent ones to stay busy. The counts are powers of two, and a vector is at most 256 bytes.
    registers: int = 2
    flat_registers: int = 2  # in a one-dimensional nest, which has no short rows to waste lanes on
    short_body: int = 64  # steps, up to which a body has registers to spare
    short_body_registers: int = 4
    many_totals_registers: int = 1  # for plain arithmetic with three totals or more, which would spill
    run_lanes: int = 8  # where indices come in runs, or beside a tiled product, whose tiles it also divides

    # Segments
    buffered: int = 16_384  # elements in all of a nest's scratch buffers, which each hold one segment
    max_segment: int = 512  # elements, a multiple of 64
    max_flat_segment: int = 2048  # in a one-dimensional nest that checks no indices, and seldom packs
    pack_unroll: int = 4  # a power of two


# By the bytes in a vector register. SSE and NEON have had no fit of their own.
TUNINGS = {
    16: Tuning(),
    32: Tuning(),
    64: Tuning(  # refitted on a Zen 5 processor
        max_columns=32,
        wide_columns=14,
        vector_products=4,
        matrix_products=48,
        constant_matrix_products=80,
        long_axis=16,
        min_block=64,
        flat_registers=4,
        short_body=16,
        short_body_registers=2,
        many_totals_registers=4,
        run_lanes=16,
    ),
}
