import copy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ge_builder.graph import DataType, Format, Operator, Placement, Shape, Tensor, TensorDesc
from ge_builder.graph.types import AttrValueType

D = DataType


def test_the_enums_have_ges_numbers():
    assert (D.DT_INT32, D.DT_BF16, D.DT_MAX, len(D)) == (3, 27, 43, 43)
    assert (Format.FORMAT_ND, Format.FORMAT_FRACTAL_NZ, Format.FORMAT_C1HWNCoC0, len(Format)) == (2, 29, 25, 54)
    assert (AttrValueType.VT_LIST_DATA_TYPE, len(AttrValueType)) == (1011, 24)


def test_str_is_ges():
    text = str(Tensor([1, 2, 3, 4], None, D.DT_INT32, Format.FORMAT_ND, [2, 2]))
    lines = ["Tensor format is 2,", "data_type is 3,", "shape is [2, 2],", "data is [[1, 2], [3, 4]]", ""]
    assert text.split("\n") == ["", *(" " * 8 + line for line in lines)]


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        ([1e-7], D.DT_FLOAT, float(np.float32(1e-7))),
        ([1.9, -1.9], D.DT_INT8, [1, -1]),
        ([True, False], D.DT_BOOL, [True, False]),
        ([True, False], D.DT_FLOAT, [1.0, 0.0]),
        ([0.1, 0.2], D.DT_DOUBLE, [0.1, 0.2]),
        ([1.5, 257.0], D.DT_BF16, [1.5, 256.0]),
        ([2**53 + 1, 1.0], D.DT_INT64, [2**53 + 1, 1]),
        ([], D.DT_FLOAT, []),
    ],
)
def test_data_comes_back_exactly(data, dtype, expected):
    assert Tensor(data, data_type=dtype).data == expected


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (ValueError, lambda: Tensor([1.0], shape=[2])),
        (ValueError, lambda: Tensor([1.0], shape=[-1])),
        (ValueError, lambda: Tensor([128], data_type=D.DT_INT8)),
        (ValueError, lambda: Tensor([float("nan")], data_type=D.DT_INT32)),
        (ValueError, lambda: Tensor([1, float("nan"), 2], data_type=D.DT_INT32)),
        (RuntimeError, lambda: Tensor([2], data_type=D.DT_BOOL)),
        (RuntimeError, lambda: Tensor([1], data_type=D.DT_STRING)),
        (TypeError, lambda: Tensor([[1.0]])),
        (TypeError, lambda: Tensor(1.0)),
        (TypeError, lambda: Tensor(["a"])),
        (TypeError, lambda: Tensor([None])),
        (TypeError, lambda: Tensor([1.0], shape=1)),
        (TypeError, lambda: Tensor([1.0], placement=0)),
        (RuntimeError, lambda: Tensor([1.0], "file")),
        (RuntimeError, lambda: Tensor(file_path="absent")),
        (RuntimeError, lambda: Tensor([1.0], placement=Placement.PLACEMENT_DEVICE)),
        (RuntimeError, lambda: Tensor([1.0]).to_device()),
        (ValueError, lambda: Tensor([1.0]).to_host()),
        (ValueError, lambda: Tensor().data),
        (ValueError, lambda: Tensor([1.0]).set_data_type(D.DT_INT8).numpy()),
        (RuntimeError, lambda: copy.deepcopy(Tensor())),
        (TypeError, lambda: TensorDesc(format=2)),
        (TypeError, lambda: Shape("12")),
        (RuntimeError, Operator),
    ],
)
def test_misuse(error, misuse):
    with pytest.raises(error):
        misuse()


def test_a_file_of_raw_bytes():
    Path("raw").write_bytes(np.arange(5, dtype=np.int16).tobytes())
    assert Tensor(None, "raw", D.DT_INT16, Format.FORMAT_ND, [2, 2]).data == [[0, 1], [2, 3]]
    with pytest.raises(RuntimeError, match="has 10 bytes"):
        Tensor(None, "raw", D.DT_INT16, Format.FORMAT_ND, [6])


def test_numpy_both_ways_and_relabelling():
    array = np.array([[1.0, -2.0]], ml_dtypes.bfloat16)
    tensor = Tensor.from_numpy(array)
    assert (tensor.data_type, tensor.shape, tensor.get_tensor_desc().shape) == (D.DT_BF16, [1, 2], (1, 2))
    assert np.shares_memory(np.asarray(tensor), array)
    assert tensor.set_data_type(D.DT_UINT16).data == [[0x3F80, 0xC000]]
    assert Tensor.from_numpy(np.array([1], ">i4")).numpy().tobytes() == np.int32(1).tobytes()


def test_shape_and_desc():
    assert [Shape(dims).get_shape_size() for dims in (None, [2, 3], [2, -1], [-2])] == [0, 6, -1, -1]
    desc = TensorDesc([1, 2], Format.FORMAT_NCHW, D.DT_INT8).set_origin_shape([2]).set_origin_format(Format.FORMAT_NC)
    assert repr(desc) == "TensorDesc(shape=[1, 2], format=0, data_type=2)"
    assert (desc.origin_shape, desc.origin_format) == ([2], Format.FORMAT_NC)


@pytest.mark.parametrize(("data", "raised"), [(["a"], ValueError), ([1, "b"], ValueError), ([None], TypeError)])
@pytest.mark.parametrize("dtype", [DataType.DT_FLOAT, DataType.DT_INT32])
def test_data_that_is_not_numeric_raises_what_ge_raises(data, raised, dtype):
    with pytest.raises(raised, match="must be numbers"):
        Tensor(data, None, dtype)
