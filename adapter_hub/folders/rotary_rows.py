"""The two orders of a head's query and key rows: transformers' halves, and the pairs of llama.cpp and torchtune."""

import numpy as np


def unpair_rows(rows: np.ndarray, head_dim: int) -> np.ndarray:
    """To transformers' order, in which a head's rows are two halves. Blocks lie within rows, so they move intact."""
    return rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def pair_rows(rows: np.ndarray, head_dim: int) -> np.ndarray:
    return rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
