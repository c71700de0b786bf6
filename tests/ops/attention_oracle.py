"""Attention from PyTorch's `scaled_dot_product_attention`, with visibility spelt out one position at a time."""

import numpy as np
import torch
import torch.nn.functional as F

CAUSAL = np.triu(np.ones((2048, 2048), bool), 1)


def to_bnsd(x, layout, heads):
    if layout == "BSH":
        x = x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
    return x if layout == "BNSD" else x.transpose(0, 2, 1, 3)


def from_bnsd(x, layout):
    x = x if layout == "BNSD" else x.transpose(0, 2, 1, 3)
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3]) if layout == "BSH" else x


def everything(i, j, d):
    return True


def one_sequence(q, k, v, scale=1.0, sees=everything, hidden=False, bias=0.0, no_key=np.inf):
    """q is [N, Sq, D], k and v [Nkv, Skv, D]. Returns the output and the log-sum-exp."""
    rows, columns = q.shape[1], k.shape[1]
    visible = np.array([[sees(i, j, columns - rows) for j in range(columns)] for i in range(rows)], bool)
    visible = visible.reshape(rows, columns) & ~np.broadcast_to(hidden, (len(q), rows, columns))
    bias = torch.from_numpy(np.where(visible, bias, -np.inf))
    q, k, v = (torch.from_numpy(x.astype(np.float64)) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    out = np.zeros((*q.shape[:2], v.shape[2]))
    if visible.size:
        out = F.scaled_dot_product_attention(q, k, v, bias, scale=scale).numpy()
    lse = torch.logsumexp(q @ k.mT * scale + bias, -1, keepdim=True).numpy()
    return out * visible.any(-1, keepdims=True), np.where(np.isneginf(lse), no_key, lse)


def attention(q, k, v, pse=None, mask=None, q_lengths=None, kv_lengths=None, *, padding=None, **options):
    """All in BNSD; the mask has four axes."""
    out, lse = np.zeros((*q.shape[:3], v[0].shape[-1] if len(v) else q.shape[3])), np.full((*q.shape[:3], 1), np.inf)
    for b in range(len(q)):
        rows = slice(q.shape[2] if q_lengths is None else q_lengths[b % len(q_lengths)])
        length = k[b].shape[1] if kv_lengths is None else kv_lengths[b % len(kv_lengths)]
        first = 0 if padding is None else k[b].shape[1] - padding - length
        columns = slice(first, first + length)
        if mask is not None:
            options["hidden"] = mask[b % len(mask), :, : q.shape[2]][:, rows, columns] != 0
        if pse is not None:
            options["bias"] = pse[b % len(pse), :, : q.shape[2]][:, rows, columns]
        out[b, :, rows], lse[b, :, rows] = one_sequence(q[b, :, rows], k[b][:, columns], v[b][:, columns], **options)
    return out, lse


def packed(q, k, v, q_ends, kv_ends, **options):
    """Layout TND."""
    out, lse = np.zeros((*q.shape[:2], v.shape[2])), np.full((*q.shape[:2], 1), np.inf)
    for a, b, c, d in zip([0, *q_ends], q_ends, [0, *kv_ends], kv_ends, strict=False):
        results = one_sequence(*(x.swapaxes(0, 1) for x in (q[a:b], k[c:d], v[c:d])), **options)
        out[a:b], lse[a:b] = (x.swapaxes(0, 1) for x in results)
    return out, lse


def unpaged(cache, table, lengths, heads):
    """One [Nkv, length, D] array for each batch."""
    cache = cache if cache.ndim == 4 else to_bnsd(cache, "BSH", heads)
    size = cache.shape[2]
    sequences = [np.zeros((heads, lengths[b % len(lengths)], cache.shape[3])) for b in range(len(table))]
    for b, sequence in enumerate(sequences):
        for t in range(sequence.shape[1]):
            sequence[:, t] = cache[table[b][t // size], :, t % size]
    return sequences
