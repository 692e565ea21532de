"""Biases, and the tokens that a row may not choose. No operation is for one row alone."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from adapter_hub.model.device import upload
from adapter_hub.model.sampling.rows import Row

_LAST_RESORT = -1e30  # finite, so that a grammar which allows nothing else can still end


def add_biases(logits: Tensor, rows: list[Row]) -> None:
    vocab = logits.shape[1]
    places: list[int] = []
    amounts: list[float] = []
    for index, row in enumerate(rows):
        job = row.chunk.job
        biases = job.sampling.logit_bias
        if job.min_tokens and row.position + 1 - len(job.prompt) < job.min_tokens:
            biases = biases | {token: _LAST_RESORT for token in job.end_ids if token < vocab}
        if biases and not row.scoring:
            places += [index * vocab + token for token in biases]
            amounts += biases.values()
    if places:
        logits.view(-1).index_add_(0, upload(places, logits.device), upload(amounts, logits.device, logits.dtype))


def limit_vocabulary(logits: Tensor, rows: list[Row]) -> None:
    limited: dict[int, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        if (limit := row.chunk.job.vocab_limit) is not None and limit < logits.shape[1]:
            limited[limit].append(index)
    for limit, indices in limited.items():
        if len(indices) == len(rows):
            logits[:, limit:].fill_(-torch.inf)
        else:
            logits[:, limit:].index_fill_(0, upload(indices, logits.device), -torch.inf)


def apply_grammars(logits: Tensor, rows: list[Row]) -> None:
    allowed = {index: row.chunk.allowed for index, row in enumerate(rows) if row.chunk.allowed is not None}
    if not allowed:
        return
    device, vocab = logits.device, logits.shape[1]
    width = -(-vocab // 8)
    joined = bytearray().join(bits[:width].ljust(width, b"\0") for bits in allowed.values())
    packed = np.frombuffer(joined, np.uint8).reshape(-1, width)
    if logits.is_cpu:  # numpy unpacks far faster than torch shifts
        banned = torch.from_numpy(np.unpackbits(packed, axis=1, bitorder="little") == 0)
    else:
        bits = upload([1 << bit for bit in range(8)], device, torch.uint8)
        banned = (upload(packed, device, torch.uint8)[..., None] & bits).flatten(1) == 0
    indices = upload(list(allowed), device)
    logits.index_copy_(0, indices, logits[indices].masked_fill_(banned[:, :vocab], -torch.inf))
