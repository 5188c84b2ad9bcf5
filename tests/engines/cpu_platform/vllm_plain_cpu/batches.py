"""The model runner's bookkeeping. `rows` maps a place in the batch to a row of request state."""

from itertools import pairwise

import torch


def _requests(rows, starts):
    """Each request's row, and the slice of the batch's tokens that are its own."""
    return [(row, slice(*span)) for row, span in zip(rows.tolist(), pairwise(starts.tolist()))]


def gather_block_table(table, output, rows, block_counts, _padded):
    for place, row in enumerate(rows.tolist()):
        count = int(block_counts[row])
        output[place, :count] = table[row, :count]


def compute_slot_mapping(table, slots, rows, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for row, own in _requests(rows, starts) if enabled else ():
        blocks = table[row, positions[own] // block_size].long()
        slots[own] = blocks * block_size + positions[own] % block_size


def prepare_prefill_inputs(input_ids, _next, rows, starts, tokens, prefill_lengths, computed):
    for row, own in _requests(rows, starts):
        if (done := int(computed[row])) < prefill_lengths[row]:
            input_ids[own] = tokens[row, done : done + own.stop - own.start]


def prepare_positions(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for place, (row, own) in enumerate(_requests(rows, starts)):
        done = int(computed[row])
        lengths[place] = length = done + own.stop - own.start
        positions[own] = torch.arange(done, length)


def insert_sampled_tokens(input_ids, rows, sampled, starts, lengths, prefill_lengths, *drafts):
    _, _, logit_count, _ = drafts
    assert logit_count == len(rows), "speculative decoding is not implemented"
    for place, (row, own) in enumerate(_requests(rows, starts)):
        if lengths[place] > prefill_lengths[row]:
            input_ids[own.stop - 1] = int(sampled[row])
    return starts[1 : len(rows) + 1].long() - 1


def record_step(rows, computed, last, _bins, sampled, counts, _rejected, starts, tokens, totals):
    for place, row in enumerate(rows.tolist()):
        if row >= 0 and counts[place]:
            last[row] = tokens[row, int(totals[row])] = int(sampled[place, 0])
            totals[row] += 1
        if row >= 0 and starts is not None:
            computed[row] += int(starts[place + 1] - starts[place])


def next_prompt_tokens(count, starts, rows, computed, tokens):
    following = torch.zeros(count, dtype=torch.int64)
    for row, own in _requests(rows, starts):
        first = int(computed[row]) + 1
        following[own] = tokens[row, first : first + own.stop - own.start]
    return following


OPS = {
    "gather_block_table_cpu": gather_block_table,
    "compute_slot_mapping_cpu": compute_slot_mapping,
    "prepare_prefill_inputs_cpu": prepare_prefill_inputs,
    "prepare_pos_seq_lens_cpu": prepare_positions,
    "combine_sampled_and_draft_tokens_cpu": insert_sampled_tokens,
    "post_update_cpu": record_step,
    "get_prompt_logprobs_token_ids_cpu": next_prompt_tokens,
    "gumbel_sample_cpu": lambda logits, *_: logits.argmax(-1),
}
