"""Digests that tell whether a call of `fit` resumes an earlier run."""

import hashlib
from typing import Any

import numpy as np

from symnet.model.batch import Batch

SAMPLE_ROWS = 256  # At least this many evenly spaced rows of each input are hashed, so the cost is bounded.


def digest_values(*values: Any) -> str:
    """Hash the text of `values`."""
    return hashlib.sha256("\n".join(map(str, values)).encode(errors="surrogatepass")).hexdigest()[:32]


def digest_batch(batch: Batch) -> str:
    """Hash the row count and a sample of the rows of each input in `batch`."""
    digest = hashlib.sha256()
    for _, array in sorted(batch.feed.arrays.items(), key=lambda item: item[0].op.name):
        rows = array if isinstance(array, list) else np.atleast_1d(array)
        digest.update(len(rows).to_bytes(8))
        sample = rows[:: max(1, len(rows) // SAMPLE_ROWS)]
        for part in sample if isinstance(sample, list) else [sample]:
            digest.update(part.tobytes())
    return digest.hexdigest()
