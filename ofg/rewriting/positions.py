"""The order of ofg's compiler passes among PyTensor's, and the reason for each place.

Three passes have no position, as they take turns with stock's rewrites: `call_masks` is part of canonicalize,
`ofg_mark_cost` of stabilize, which is the last that PyMC runs before it takes its gradient, and `scattered_sums` of
specialize.
"""

from typing import Any

from pytensor.compile.mode import optdb

POSITIONS = {
    "ofg_unmark_cost": -0.05,  # first, as the mark is only for `grad`
    "ofg_jax_source": -0.04,  # while the graph still has all its rules
    "ofg_observed_data": -0.03,  # before PyMC inlines its random variables
    "ofg_inline": -0.02,  # before any stabilizing rewrite; it marks the function for the passes that follow
    "ofg_plain_masks": -0.018,  # once ops are open, and while the masks have the form that they were given
    "ofg_choose_rows": -0.015,  # once the linker is known, and before stock's inlining
    "ofg_track_lengths": 0.01,  # after the first merge, and before shapes become arithmetic
    "ofg_seal_writes": 0.02,  # before the rewrites that assume that no index repeats
    "ofg_batched_scans": 0.04,  # before stock's rewrites of scans, which do not look inside a batch
    "ofg_long_sums": 0.98,  # just before stock moves writes out of sums
    "ofg_keep_initial_rows_out": 1.6115,  # just before stock shortens a scan's buffer
    "ofg_cap_result_rows": 1.613,  # straight after stock shortens a scan's buffer
    "ofg_share_series": 3.3,  # once equal parameters are merged, and unused derivatives are gone
    "ofg_unseal_writes": 3.4,  # after the rewrites that assume that no index repeats
    "ofg_one_buffer": 3.5,  # after stock has merged what writes it can
    "ofg_forget_lengths": 3.6,  # once the writes are gathered
    "ofg_outline": 11,  # once no output is in use only for its shape
    "ofg_torch_sharing": 48,  # before the next merge
    "ofg_skip_checks": 48.9,  # in a kernel for JAX, once those that always fail are known
    "ofg_loops": 48.95,  # after the branches of a lazy `ifelse` are set apart, and before stock's fusion
    "ofg_bounds": 48.96,  # before stock fuses lookups into its loops
    "ofg_wide_sums": 49.5,  # after stock has flattened sums
    "ofg_write_in_place": 50.1,  # with stock's in-place rewrites
    "ofg_regions_in_place": 50.1,  # likewise
    "ofg_torch": 99,  # so late that nothing removes its mark
    "ofg_jax_mark": 99,  # likewise
    "ofg_unalias": 100.6,  # once all in-place work is settled
}


def register_pass(name: str, rewriter: Any, *tags: str) -> None:
    optdb.register(name, rewriter, *tags, position=POSITIONS[name])
