"""Custom passes, as in GE's `ge.passes`: patterns, decompositions and whole-graph passes."""

import sys
from types import ModuleType

from ge_builder.passes._context import PassContext
from ge_builder.passes._rewriting import SubgraphBoundary, SubgraphInput, SubgraphOutput, SubgraphRewriter
from ge_builder.passes._running import apply_pass
from ge_builder.passes.base import DecomposePass, FusionBasePass, PassStage, PatternFusionPass, infer_shape
from ge_builder.passes.fuse_inspector import FuseCheckResult, can_fuse, report_fuse
from ge_builder.passes.pattern import (
    MatchResult,
    NodeIo,
    Pattern,
    PatternMatcherConfig,
    PatternMatcherConfigBuilder,
    create_pattern,
    pattern,
)
from ge_builder.passes.registry import (
    clear_registered_passes,
    get_registered_pass_by_descriptor_key,
    get_registered_pass_dicts,
    get_registered_passes,
    register_decompose_pass,
    register_fusion_pass,
)
from ge_builder.passes.replacement import create_replacement

__all__ = [
    "DecomposePass",
    "FuseCheckResult",
    "FusionBasePass",
    "MatchResult",
    "NodeIo",
    "PassContext",
    "PassStage",
    "Pattern",
    "PatternFusionPass",
    "PatternMatcherConfig",
    "PatternMatcherConfigBuilder",
    "SubgraphBoundary",
    "SubgraphInput",
    "SubgraphOutput",
    "SubgraphRewriter",
    "apply_pass",
    "can_fuse",
    "clear_registered_passes",
    "create_pattern",
    "create_replacement",
    "get_registered_pass_by_descriptor_key",
    "get_registered_pass_dicts",
    "get_registered_passes",
    "infer_shape",
    "pattern",
    "register_decompose_pass",
    "register_fusion_pass",
    "report_fuse",
]


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """Keep the decorator `pattern` when the module of that name is imported again, as `ge.passes.pattern`."""
        if not (name == "pattern" and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
