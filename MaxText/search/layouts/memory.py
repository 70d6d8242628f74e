"""A layout's memory on one device, by arithmetic. The factors are read off compiled steps."""

from collections import Counter

from MaxText.search.layouts.share import Share
from MaxText.search.layouts.sizes import Cycle

_LARGEST_TILE_BYTES = 2 * 2**30
# Attention's backward pass, for each value of the queries. Packed rows cost cuDNN's more.
_WORKSPACE_BYTES, _PACKED_WORKSPACE_BYTES = 20, 32
# How many of each a layer's backward pass holds, when it has room to overlap.
_ACTIVATIONS, _GATHERED_STREAMS, _GATHERED_KEYS = 1.5, 6, 6
_ON_THEIR_WAY = 3  # layers whose residuals are being copied to the host or back
_WITH_A_NEIGHBOUR = 1.4  # times as much, when two layers can overlap
# All of a layer's values, as a multiple of the named ones. A loop stores what XLA would fuse.
_UNNAMED, _UNNAMED_IN_A_LOOP = 1.5, 4.2


def needed_bytes(share: Share, cycle: Cycle) -> float:
    """The peak is in the loss or in the last layer's backward pass, with all else kept."""
    sizes, layout = share.sizes, share.layout
    together = sizes.layers_together(layout, cycle)
    gradients = share.stored * sizes.trained
    held = share.stored * sizes.state_bytes + _saved_bytes(share, cycle)
    on_host = sizes.kept(share.tensor, share.expert, cycle).on_host
    held += min(together, _ON_THEIR_WAY) * layer_bytes(share, on_host)
    if stages := layout.stages:
        own = stages.repeats * stages.chunk_layers * share.layer_weights
        whole = own + sizes.tables * share.table
        held += whole * (sizes.value_bytes + sizes.trained_share * sizes.sum_bytes)
        return held + max(_in_the_loss(share), _in_a_layer(share, together))
    if layout.microbatches > 1:
        held += gradients * sizes.sum_bytes
    if layout.gathers_once or cycle == (None,):
        held += sizes.layers * share.layer_weights * sizes.value_bytes
    if layout.gathers_once and layout.microbatches > 1:
        held += share.table * (sizes.value_bytes + sizes.trained_share * sizes.sum_bytes)
    # A loop makes room for all its layers' gradients before it frees anything.
    stacked = gradients * sizes.value_bytes if layout.scan_unroll else 0
    return held + max(_in_the_loss(share), _in_a_layer(share, together) + stacked)


def host_bytes(share: Share, cycle: Cycle) -> float:
    on_host = share.sizes.kept(share.tensor, share.expert, cycle).on_host
    return _layers_kept(share) * layer_bytes(share, on_host)


def layer_bytes(share: Share, values: Counter) -> float:
    """Of these residuals, for a microbatch."""
    total = values.total() + (share.key_copies - 1) * (values["key_proj"] + values["value_proj"])
    if share.layout.split.gathers_keys and share.sizes.pays_for_packing:
        total += values["context"]
    return total * share.tokens * share.sizes.value_bytes


def _layers_kept(share: Share) -> int:
    if not (stages := share.layout.stages):
        return share.sizes.layers
    turns = min(stages.count * (stages.repeats + 2) - 1, stages.microbatches * stages.repeats)
    return turns * stages.chunk_layers


def _saved_bytes(share: Share, cycle: Cycle) -> float:
    kept = share.sizes.kept(share.tensor, share.expert, cycle)
    one_layer = layer_bytes(share, kept.on_device)
    if kept.is_everything:
        one_layer *= _UNNAMED_IN_A_LOOP if share.layout.scan_unroll else _UNNAMED
        one_layer += 2 * _stream_bytes(share)  # each block's input, as gathered
    return _layers_kept(share) * one_layer


def _stream_bytes(share: Share) -> float:
    return share.tokens * share.sizes.width * share.sizes.value_bytes


def _in_the_loss(share: Share) -> float:
    """Each slice has a tile of logits and their gradient. Tiles sum the table's gradient."""
    logits = share.logits * share.sizes.value_bytes
    tiles = min(logits, share.slices * _LARGEST_TILE_BYTES)
    tables = 1 if tiles == logits and share.slices == 1 else 2
    return 2 * tiles + tables * share.table * share.sizes.value_bytes + 2 * _stream_bytes(share)


def _in_a_layer(share: Share, together: int) -> float:
    sizes, split = share.sizes, share.layout.split
    own = _ACTIVATIONS * share.tokens * share.activations + share.layer_weights
    values = (
        own * (1 if together == 1 else _WITH_A_NEIGHBOUR) + _GATHERED_KEYS * share.gathered_keys
    )
    each_query = _PACKED_WORKSPACE_BYTES if sizes.pays_for_packing else _WORKSPACE_BYTES
    calls = len(share.layout.overlap.rows) * (2 if split.gathers_keys else 1)
    workspace = each_query * share.queries * share.tokens / calls
    streams = _GATHERED_STREAMS * _stream_bytes(share) if share.tensor > 1 else 0
    return values * sizes.value_bytes + workspace + streams
