from unittest import mock

import numpy as np
import pytest

from ge_builder.error import (
    DTypeError,
    OperatorError,
    OutOfRangeError,
    PortabilityWarning,
    ShapeError,
    UnsupportedError,
)
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.ops.registry import operators
from tests.ops.attention_oracle import CAUSAL
from tests.support.graphs import flatten, input_like, run
from tests.support.operators import BF16

PFA, IFA, FIAS = ge.PromptFlashAttention, ge.IncreFlashAttention, ge.FusedInferAttentionScore


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


def ints(*values):
    return np.array(values, np.int64)


ONE = np.ones(1, np.float32)
PAGED = {"key": zeros(3, 4, 16), "block_size": 4, "block_table": np.array([[0, 1], [2, 0]], np.int32)}
PACKED = {"query": zeros(5, 2, 8), "key": zeros(7, 2, 8), "input_layout": "TND"}
PREFIX = dict.fromkeys(("key_shared_prefix", "value_shared_prefix"), zeros(1, 3, 16))
APART = {"key": zeros(2, 7, 16, dtype=np.int8), "key_antiquant_scale": ONE, "value_antiquant_scale": ONE}


def build(op, given, *, fed=False):
    """A valid call but for `given`. Its arrays are constants, or inputs if `fed`."""
    given = {"query": zeros(2, 1 if op is IFA else 5, 16), "key": zeros(2, 7, 16), "num_heads": 2} | given
    given = {"value": given["key"], "num_key_value_heads": 0} | given
    builder, feeds = GraphBuilder(), []
    for name, array in given.items():
        if isinstance(array, np.ndarray):
            holder = input_like(builder, len(feeds), array) if fed else builder.create_const(array)
            given[name] = [holder] if name in ("key", "value") and op is not PFA else holder
            feeds.append(array)
    return builder.build_and_reset(flatten(op(**given))), feeds


@pytest.mark.parametrize(
    ("op", "given", "error", "message"),
    [
        (PFA, {"num_heads": 3}, ShapeError, "does not divide into num_heads=3"),
        (PFA, {"num_heads": 0}, OperatorError, "above 0"),
        (PFA, {"num_heads": 4, "num_key_value_heads": 3}, OperatorError, "must divide num_heads"),
        (PFA, {"input_layout": "BNSD"}, ShapeError, "must have 4 dimensions"),
        (PFA, {"value": zeros(2, 6, 16)}, ShapeError, "must have the same shape"),
        (PFA, {"key": zeros(1, 7, 16)}, ShapeError, "the batch size of query"),
        (PFA, {"sparse_mode": 5}, OperatorError, "sparse_mode=5 is not valid"),
        (PFA, {"sparse_mode": 1}, OperatorError, "needs an atten_mask"),
        (PFA, {"sparse_mode": 3}, ShapeError, "compressed atten_mask"),
        (PFA, {"sparse_mode": 2, "atten_mask": zeros(5, 7, dtype=bool)}, ShapeError, "compressed atten_mask"),
        (PFA, {"atten_mask": zeros(5, 6, dtype=bool)}, ShapeError, "Sq = 5 and Skv = 7"),
        (PFA, {"atten_mask": zeros(4, 7, dtype=bool)}, ShapeError, "Sq = 5 and Skv = 7"),
        (PFA, {"atten_mask": zeros(2, 2, 5, 7, dtype=bool)}, ShapeError, r"\[B or 1, 1, Sq, Skv\]"),
        (PFA, {"pre_tokens": 1, "next_tokens": -2}, OperatorError, "leave no key visible"),
        (PFA, {"pse_shift": zeros(1, 2, 5, 6)}, ShapeError, "at least Skv"),
        (PFA, {"actual_seq_lengths": ints(6)}, OutOfRangeError, "holds 6"),
        (PFA, {"quant_offset2": ONE}, OperatorError, "needs quant_scale2"),
        (PFA, {"quant_scale2": np.ones(8, np.float32)}, ShapeError, r"N\*D = 16"),
        (PFA, {"deq_scale1": ONE}, DTypeError, "only for an int8 query"),
        (PFA, {"query": zeros(2, 5, 16, dtype=np.int8)}, DTypeError, "needs all of deq_scale1"),
        (PFA, PACKED, OperatorError, "cumulative ends"),
        (PFA, PACKED | {"actual_seq_lengths": ints(3, 2), "actual_seq_lengths_kv": ints(3, 7)}, OperatorError, "falls"),
        (IFA, {"num_key_value_heads": 1}, ShapeError, "num_key_value_heads=1"),
        (IFA, {"query": zeros(2, 5, 16)}, ShapeError, "must have S = 1"),
        (IFA, {"key": zeros(2, 7, 16, dtype=np.int8)}, DTypeError, "needs the antiquant_scale"),
        (IFA, {"key": zeros(2, 7, 16, dtype=np.int8), "antiquant_scale": zeros(16)}, ShapeError, r"must be \[2\]"),
        (IFA, PAGED, OperatorError, "block_table needs actual_seq_lengths"),
        (IFA, PAGED | {"actual_seq_lengths": ints(1), "block_size": 8}, ShapeError, "blocks of 4 tokens"),
        (FIAS, {"query_rope": zeros(2, 5, 8)}, OperatorError, "both or neither"),
        (FIAS, {"query_rope": zeros(2, 5, 8), "key_rope": zeros(2, 6, 8)}, ShapeError, "must be as key"),
        (FIAS, {"query_rope": zeros(2, 4, 8), "key_rope": zeros(2, 7, 8)}, ShapeError, "as query is"),
        (FIAS, {"key_shared_prefix": zeros(1, 3, 16)}, OperatorError, "both or neither"),
        (FIAS, PREFIX | {"value_shared_prefix": zeros(2, 3, 16)}, ShapeError, "one batch"),
        (FIAS, PREFIX | {"actual_shared_prefix_len": ints(4)}, OutOfRangeError, "holds 4"),
        (FIAS, PREFIX | {"atten_mask": zeros(5, 7, dtype=bool)}, ShapeError, "Skv = 10"),
        (FIAS, {"learnable_sink": zeros(3)}, ShapeError, "one score for each query head"),
        (FIAS, {"key": zeros(2, 7, 16, dtype=np.int8), "key_antiquant_scale": ONE}, OperatorError, "both or neither"),
        (FIAS, APART | {"key_antiquant_mode": 1}, ShapeError, r"\[B, Skv\]"),
        (FIAS, APART | {"value_antiquant_mode": 4}, OperatorError, "needs a paged cache"),
        (FIAS, {"query_padding_size": ints(2), "actual_seq_lengths": ints(4)}, OutOfRangeError, "query_padding_size 2"),
    ],
)
def test_mistakes_raise_at_the_call(op, given, error, message):
    with pytest.raises(error, match=message):
        build(op, given)


@pytest.mark.parametrize(
    ("op", "given", "message"),
    [
        (PFA, {"actual_seq_lengths": ints(5, 6)}, "actual_seq_lengths holds 6"),
        (PFA, {"actual_seq_lengths_kv": ints(8)}, "actual_seq_lengths_kv holds 8"),
        (IFA, {"actual_seq_lengths": ints(-1)}, "holds -1"),
        (IFA, {"actual_seq_lengths": ints(8)}, "holds 8"),
        (IFA, {"actual_seq_lengths": ints(3, -1)}, "holds -1"),
        (IFA, {"actual_seq_lengths": ints(3, 5), "kv_padding_size": ints(3)}, "kv_padding_size 3"),
        (IFA, PAGED | {"actual_seq_lengths": ints(9, 1)}, "holds 9"),
        (IFA, PAGED | {"actual_seq_lengths": ints(5, 1), "block_table": np.int32([[0, -1], [1, 0]])}, "holds -1"),
        (IFA, PAGED | {"actual_seq_lengths": ints(5, 1), "block_table": np.int32([[0, 3], [1, 0]])}, "holds 3"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*block_size is 4")
def test_a_fed_value_out_of_range_names_the_node(op, given, message):
    graph, feeds = build(op, given, fed=True)
    with pytest.raises(OutOfRangeError, match=rf"(?s){message}.*in {op.__name__}_0 at test_attention_checks.py:\d+"):
        run(graph, *feeds)


HALF_MASK = {"atten_mask": zeros(5, 7), "sparse_mode": 1}
BAND = {"pre_tokens": 1, "next_tokens": 2}


def hiding_outside(before, after):
    return np.array([[not i - before <= j <= i + after for j in range(7)] for i in range(5)])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"query": zeros(2, 5, 16, dtype=np.float32), "key": zeros(2, 7, 16, dtype=np.float32)}, "query is float32"),
        ({"query": zeros(2, 5, 16, dtype=BF16)}, "differ in dtype"),
        ({"query": zeros(1, 1, 257), "key": zeros(1, 1, 257), "num_heads": 257}, "at most 256"),
        ({"query": zeros(1, 1, 513), "key": zeros(1, 1, 513), "num_heads": 1}, "at most 512"),
        ({"query": zeros(1, 1, 65), "key": zeros(1, 1, 1), "num_heads": 65, "num_key_value_heads": 1}, "at most 64"),
        (HALF_MASK | {"inner_precise": 0}, "inner_precise 0"),
        (HALF_MASK | {"pse_shift": zeros(1, 2, 5, 7), "quant_scale2": ONE}, "pse_shift or an int8 output"),
        ({"atten_mask": zeros(5, 7, dtype=np.float32)}, "atten_mask is float32"),
        ({"atten_mask": zeros(5, 7) - 10000}, "no additive bias"),
        ({"atten_mask": zeros(2, 5, 7)}, "visible outside pre_tokens=214748647 and next_tokens=0"),
        (BAND | {"atten_mask": hiding_outside(2, 2)}, "pass sparse_mode=1"),
        (BAND | {"atten_mask": hiding_outside(1, 3)}, "pass sparse_mode=1"),
        ({"atten_mask": ~CAUSAL, "sparse_mode": 2}, "strictly above the diagonal"),
        ({"quant_scale2": ONE, "quant_offset2": np.ones(16, np.float32)}, "differ in dtype or size"),
        (
            {"key": zeros(2, 4, 16), "atten_mask": CAUSAL, "sparse_mode": 3, "quant_scale2": ONE, "quant_offset2": ONE},
            "wholly outside the band",
        ),
    ],
)
def test_a_board_limit_is_one_warning(given, message):
    with pytest.warns(PortabilityWarning, match=message) as caught:
        run(build(PFA, given)[0])
    assert len(caught) == 1


STEP = {"query": zeros(2, 1, 16)}
ENDS = {"actual_seq_lengths": ints(5), "actual_seq_lengths_kv": ints(7)}


@pytest.mark.parametrize(
    ("op", "given", "message"),
    [
        (FIAS, STEP | {"atten_mask": zeros(2, 1, 1, 7)}, "does not go with a decode step"),
        (FIAS, STEP | {"actual_seq_lengths": ints(7)}, "go in actual_seq_lengths_kv"),
        (FIAS, STEP | {"sparse_mode": 4, "pre_tokens": 3}, "another result: .* sees every key"),
        (IFA, {"kv_padding_size": ints(1)}, "ignored without actual_seq_lengths"),
        (IFA, PAGED | {"actual_seq_lengths": ints(1)}, "a multiple of 16"),
        (PFA, {"value": zeros(2, 7, 8)}, "only 192 and 128 may differ"),
        (PFA, {"query": zeros(129, 5, 16), "key": zeros(129, 7, 16)}, "at most 128"),
        (PFA, PACKED | ENDS, "TND takes 128 and 128"),
        (PFA, {"atten_mask": np.ones((5, 7), bool), "sparse_mode": 1}, "another result: .* hides a whole row"),
        (FIAS, {"query_rope": zeros(2, 5, 8), "key_rope": zeros(2, 7, 8)}, "64 for each head.* 128 or 512"),
        (FIAS, {"learnable_sink": zeros(2, dtype=BF16)}, "only with packed sequences"),
        (FIAS, {"input_layout": "BSH_NBSD"}, "only with query_rope"),
        (FIAS, APART | {"value_antiquant_mode": 2, "value_antiquant_scale": zeros(2)}, "not 0 and 1"),
    ],
)
def test_a_limit_of_one_form_warns(op, given, message):
    with pytest.warns(PortabilityWarning, match=message):
        build(op, given)


@pytest.mark.filterwarnings("error")
def test_deepseeks_forms_are_silent():
    sizes = {"query": zeros(5, 2, 192), "key": zeros(7, 2, 192), "value": zeros(7, 2, 128)}
    build(FIAS, PACKED | ENDS | sizes | {"atten_mask": CAUSAL, "sparse_mode": 3})
    latent = {"query": zeros(1, 1, 128 * 512), "key": zeros(1, 128, 512), "num_heads": 128, "num_key_value_heads": 1}
    rope = {"query_rope": zeros(1, 1, 128 * 64), "key_rope": zeros(1, 128, 64), "actual_seq_lengths_kv": ints(7)}
    build(FIAS, latent | rope | {"block_table": np.zeros((1, 1), np.int32), "block_size": 128})


def test_an_empty_softmax_lse_does_not_keep_the_call_from_onnx_runtime():
    graph, feeds = build(FIAS, {}, fed=True)
    with mock.patch.object(operators()["FusedInferAttentionScore"], "kernel", side_effect=AssertionError):
        assert [y.shape for y in run(graph, *feeds)] == [(2, 5, 16), (0,)]


def test_the_layers_of_a_model_scan_their_mask_once():
    builder = GraphBuilder()
    x, mask = builder.create_const(zeros(1, 5, 16)), builder.create_const(CAUSAL)
    windows = np.lib.stride_tricks.sliding_window_view
    with mock.patch.object(np.lib.stride_tricks, "sliding_window_view", wraps=windows) as scans:
        for _ in range(4):
            PFA(x, x, x, atten_mask=mask, num_heads=1, sparse_mode=3)
    assert scans.call_count == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "given",
    [
        HALF_MASK,
        BAND | {"atten_mask": hiding_outside(1, 2)},
        {"atten_mask": hiding_outside(5, 0).astype(np.float16)},
        {"atten_mask": CAUSAL, "sparse_mode": 3, "quant_scale2": ONE, "quant_offset2": ONE * 0},
    ],
)
def test_a_call_within_the_limits_is_silent(given):
    assert not run(build(PFA, given)[0])[0].any()


@pytest.mark.parametrize(
    ("op", "given", "message"),
    [
        (
            PFA,
            dict.fromkeys(("query", "key"), zeros(2, 5, 16, dtype=np.int8))
            | dict.fromkeys(("deq_scale1", "quant_scale1", "deq_scale2"), ONE),
            "deq_scale1",
        ),
        (FIAS, APART | {"key_antiquant_mode": 6}, "mode 6"),
        (FIAS, {"pse_type": 2}, "pse_type"),
        (FIAS, PREFIX | {"actual_seq_lengths_kv": ints(1), "kv_padding_size": ints(1)}, "shared prefix"),
    ],
)
@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_what_the_source_leaves_open_builds_but_does_not_run(op, given, message):
    graph, _ = build(op, given)
    with pytest.raises(UnsupportedError, match=message):
        run(graph)
