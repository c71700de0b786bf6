"""Tensor-parallel layers, written with the public ES API alone, and a check that a sharding keeps the result."""

from ge_builder.compiler.shares import shard
from ge_builder.graph._weight import Weight
from ge_builder.parallel._caches import KvCache, PagedKvCache
from ge_builder.parallel._layers import TensorParallel
from ge_builder.parallel._verify import verify
from ge_builder.parallel._weights import Linear

__all__ = ["KvCache", "Linear", "PagedKvCache", "TensorParallel", "Weight", "shard", "verify"]
