"""The words that prototypes are written in: ports, attribute types, dtypes and CANN's named sets of dtypes."""

from __future__ import annotations

from collections.abc import Iterable

from ge_builder.ir import AttrType, DataType, Kind, Port

Int, Float, String, Bool = AttrType.Int, AttrType.Float, AttrType.String, AttrType.Bool
Type, Tensor = AttrType.Type, AttrType.Tensor
ListInt, ListFloat, ListString = AttrType.ListInt, AttrType.ListFloat, AttrType.ListString

FLOAT16, BF16, FLOAT, DOUBLE = DataType.DT_FLOAT16, DataType.DT_BF16, DataType.DT_FLOAT, DataType.DT_DOUBLE
INT8, INT16, INT32, INT64 = DataType.DT_INT8, DataType.DT_INT16, DataType.DT_INT32, DataType.DT_INT64
BOOL, UINT8, UINT64, UNDEFINED = DataType.DT_BOOL, DataType.DT_UINT8, DataType.DT_UINT64, DataType.DT_UNDEFINED


def dtypes(names: str) -> frozenset[DataType]:
    """The set of space-separated names without their `DT_`."""
    return frozenset(DataType[f"DT_{name}"] for name in names.split())


FLOATS = dtypes("FLOAT FLOAT16 BF16")
HALVES = dtypes("FLOAT16 BF16")
INDEX = dtypes("INT32 INT64")
SIGNED = dtypes("INT8 INT16 INT32 INT64")
UNSIGNED = dtypes("UINT8 UINT16 UINT32 UINT64")
INTEGER = SIGNED | UNSIGNED
COMPLEXES = dtypes("COMPLEX32 COMPLEX64 COMPLEX128")
QUANTIFIED = dtypes("QINT8 QINT16 QINT32 QUINT8 QUINT16")
FLOAT8S = dtypes("HIFLOAT8 FLOAT8_E5M2 FLOAT8_E4M3FN")
FLOAT4S = dtypes("FLOAT4_E2M1 FLOAT4_E1M2")
REAL_NUMBER = INTEGER | FLOATS | {DOUBLE}
UNARY = FLOATS | COMPLEXES | {DOUBLE}
NUMBER = REAL_NUMBER | COMPLEXES | dtypes("QINT8 QINT32 QUINT8")
BASIC = NUMBER | QUANTIFIED
ALL = BASIC | dtypes("BOOL RESOURCE STRING")

NAMED_SETS = {
    "ALL": ALL,
    "BasicType": BASIC,
    "ComplexDataType": COMPLEXES,
    "FLOAT": FLOATS,
    "FloatingDataType": dtypes("FLOAT FLOAT16 DOUBLE"),
    "IndexNumberType": INDEX,
    "IntegerDataType": INTEGER,
    "NumberType": NUMBER,
    "OrdinaryType": REAL_NUMBER | COMPLEXES | {BOOL},
    "QuantifiedType": QUANTIFIED,
    "RealNumberType": REAL_NUMBER,
    "SignedDataType": SIGNED,
    "UnaryDataType": UNARY,
    "UnsignedDataType": UNSIGNED,
}
"""`TensorType::<name>()` in a REG_OP declaration."""


def Input(name: str, allowed: Iterable[DataType]) -> Port:
    return Port(name, frozenset(allowed))


def OptionalInput(name: str, allowed: Iterable[DataType]) -> Port:
    return Port(name, frozenset(allowed), Kind.OPTIONAL)


def DynamicInput(name: str, allowed: Iterable[DataType]) -> Port:
    return Port(name, frozenset(allowed), Kind.DYNAMIC)


Output = Input
DynamicOutput = DynamicInput
