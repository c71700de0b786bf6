from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ge_builder.codegen.headers import read_headers
from ge_builder.codegen.package import package_files
from ge_builder.codegen.regop import declaration_of
from ge_builder.ir import AttrType, Kind
from ge_builder.ir import DataType as DT
from ge_builder.ops.registry import operators


def read(content):
    Path("ops.h").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_headers([Path("ops.h")])


def op(clauses, name="A"):
    return f"REG_OP({name})\n{clauses}\n.OP_END_FACTORY_REG({name})\n"


def proto(clauses, before=""):
    catalogue = read(before + op(clauses))
    assert catalogue.errors == []
    return catalogue.declarations["A"].proto


PAIR, INDEX = {DT.DT_FLOAT, DT.DT_INT8}, {DT.DT_INT32, DT.DT_INT64}


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        ("TensorType({DT_FLOAT, DT_INT8})", PAIR),
        ("ge::TensorType ( { ge::DT_FP32 , \\\n DT_INT8, } ),", PAIR),
        ("TensorType{DT_FLOAT, /* DT_BOOL, */ DT_INT8}", PAIR),
        ("TensorType({DT_FLOAT, DT_INT8)}", PAIR),
        ("TensorType({DT_FLOAT, DT_INT8)", PAIR),
        ("TensorType::IndexNumberType()", INDEX),
        ("TensorType({IndexNumberType, DT_FLOAT, DT_INT8})", PAIR | INDEX),
        ("TensorType({TensorType::IndexNumberType(), DT_BFLOAT16})", INDEX | {DT.DT_BF16}),
        ('"T"', PAIR),
        ('"Both"', PAIR | INDEX),
        ("TensorType({MINE})", PAIR),
        ('"Undefined"', None),
        ('"Loop"', None),
        ("TesnorType({DT_FLOAT})", None),
        ("TensorType({DT_FLOAT, DI_UINT16})", None),
        ("int32", None),
        ("TensorType.ALL()", None),
        ("TensorType({BasicType(). RealNumberType()})", None),
    ],
)
def test_types(types, expected):
    symbols = """.DATATYPE(T, TensorType({DT_FLOAT, DT_INT8})) .DATATYPE(I, TensorType::IndexNumberType())
        .DATATYPE(Both, Promote({"T", "I"})) .DATATYPE(Loop, Promote({"Loop"}))"""
    read_back = proto(
        f".INPUT(x, {types}) .OUTPUT(y, TensorType::ALL()) {symbols}", "#define MINE DT_FLOAT, \\\n DT_INT8\n"
    )
    assert read_back.inputs[0].dtypes == expected
    assert [port.name for port in read_back.outputs] == ["y"]


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("Int, -3", -3),
        ("int, 0x7FFFFFFF", 2**31 - 1),
        ("Int, 0xf", 15),
        ("Int, 010", 8),
        ("Int, 5LL", 5),
        ("Int, ge::DT_INT32", 3),
        ("Int, 1 << 4", 16),
        ("Int, 1.0", 1),
        ("Int, false", 0),
        ("Int, LIMIT", -7),
        ("Float, 1", 1.0),
        ("Float, -1.0f", -1.0),
        ("Float, 1e-6", 1e-6),
        ("Float, 1E-3F", 1e-3),
        ("Float, .5", 0.5),
        ("Bool, true", True),
        ("Bool, 0", False),
        ('String, "a, b) // \\"c\\" " ".INPUT("', 'a, b) // "c" .INPUT('),
        ('String, "中文\\n"', "中文\n"),
        ('String, ""', ""),
        ("Type, DT_FLOAT16", DT.DT_FLOAT16),
        ("Type, ge::DataType::DT_FLOAT", DT.DT_FLOAT),
        ("ListInt, {}", []),
        ("ListInt, {1, -1,}", [1, -1]),
        ("ListInt, ge::UNKNOWN_SHAPE", [-1]),
        ("ListInt, ge::UNKNOWN_RANK", [-2]),
        ("ListFloat, {1.f / 255, 1 / 2, 2}", [1 / 255, 0.0, 2.0]),
        ("ListBool, {true, 0}", [True, False]),
        ('ListString, {"a", "b"}', ["a", "b"]),
        ("ListType, {DT_INT8}", [DT.DT_INT8]),
        ("ListListInt, {}", []),
        ("ListListInt, {{}, {}}", [[], []]),
        ("ListListInt, {{1}, {2, 3}}", [[1], [2, 3]]),
    ],
)
def test_defaults(declared, expected):
    (attr,) = proto(f".ATTR(a, {declared})", "#define LIMIT (-7)\n").attrs
    assert repr(attr.default) == repr(expected)


@pytest.mark.parametrize("declared", ["Int", "Int, ", "Int, kSomewhere", "Float, 1 / 0", 'Int, "1"'])
def test_an_attribute_without_a_readable_default_is_required(declared):
    catalogue = read(op(f".ATTR(a, {declared})"))
    assert catalogue.declarations["A"].proto.attrs[0].required
    assert str(catalogue.notes[0]).startswith("ops.h:2: A: a has no default")


def test_order_counts_within_a_kind():
    read_back = proto(
        """. ATTR (t, Tensor, Tensor()).DYNAMIC_OUTPUT(y, "T").OPTIONAL_INPUT(b, "T").GRAPH(g).
        DYNAMIC_INPUT(a, "T") .ATTR(n, Int, 1) .REQUIRED_ATTR(n, Int) .DYNAMIC_GRAPH(h) .INPUT(a, "T")"""
    )
    assert [(x.name, x.kind) for x in read_back.inputs] == [
        ("b", Kind.OPTIONAL),
        ("a", Kind.DYNAMIC),
        ("a_1", Kind.REQUIRED),
    ]
    assert [(x.name, x.type, x.required) for x in read_back.attrs] == [
        ("t", AttrType.Tensor, False),
        ("n", AttrType.Int, True),
    ]
    assert [(x.name, x.dynamic) for x in read_back.subgraphs] == [("g", False), ("h", True)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
def test_encodings_and_line_ends(encoding):
    # In GBK the second byte of 診 is a backslash, which would continue the comment.
    text = "/* licence */ namespace ge {\n/**\n*@brief 两数相加. \\n\n*@li x: it's\n*/\n#ifndef A_H\n" + op(
        '// 診\n.INPUT(x, "T")'
    )
    declared = read(text.replace("\n", "\r\n").encode(encoding)).declarations["A"]
    assert (declared.doc, declared.line, len(declared.proto.inputs)) == ("两数相加.\n- x: it's", 7, 1)


def test_the_preprocessor():
    catalogue = read(
        "#define REG_OP(x) \\\n class x {\n#define INPUT(x, t) N()\n"
        '#define UNARY(name, ...) REG_OP(name##V2).INPUT(x, "T")'
        ".ATTR(a, ListInt, __VA_ARGS__).OP_END_FACTORY_REG(name##V2)\n"
        f"// {op('', 'InComment').replace(chr(10), ' ')}\n/* {op('', 'InBlock')} */\n"
        'const char *text = "REG_OP(InString)";\n'
        f"#if 0\nit's off\n#ifdef X\n#endif\n{op('', 'Off')}#else\n{op('', 'On')}#endif\n"
        f"#ifdef OPTION\n{op('', 'Either')}#else\n{op('', 'Or')}#endif\n"
        "UNARY(Made, {1, 2})\n" + op("#if defined(OPTION)\n.ATTR(a, Int, 1)\n#else\n.ATTR(a, Int, 2)\n#endif")
    )
    assert (catalogue.errors, catalogue.notes) == ([], [])
    assert list(catalogue.declarations) == ["On", "Either", "Or", "MadeV2", "A"]
    assert [catalogue.declarations[name].proto.attrs[0].default for name in ("MadeV2", "A")] == [[1, 2], 2]


def test_macros_that_multiply_end_soon():
    macros = "".join(f"#define M{k} M{k + 1} M{k + 1} M{k}\n" for k in range(60))
    assert proto(".INPUT(x, M0)", macros).inputs[0].dtypes is None


@pytest.mark.parametrize(
    ("broken", "line", "words"),
    [
        ('REG_OP(B)\n.INPUT(x, "T")\n', 1, "does not end"),
        (op('.INPTU(x, "T")', "B"), 2, ".INPTU is not a clause"),
        (op(".ATTR(a, Bytes, {})", "B"), 2, "unknown type 'Bytes'"),
        (op('.INPUT(, "T")', "B"), 2, "must start with a name"),
        (op(".ATTR(a, Tensor, Tensor(desc))", "B"), 2, "not empty"),
        ("REG_OP(1)\n.OP_END_FACTORY_REG(1)\n", 1, "REG_OP(Name)"),
    ],
)
def test_an_unreadable_prototype_is_reported_and_the_rest_go_on(broken, line, words):
    catalogue = read(broken + op(""))
    (error,) = catalogue.errors
    assert (list(catalogue.declarations), error.line) == (["A"], line)
    assert words in error.text


def test_the_first_declaration_counts_and_links_are_followed_once():
    Path("inc/deep").mkdir(parents=True)
    Path("inc/deep/loop").symlink_to("..")
    for name, default in (("inc/a.h", 1), ("inc/b.h", 1), ("inc/deep/c.h", 2), ("inc/notes.txt", 3)):
        Path(name).write_text(op(f".ATTR(a, Int, {default})"))
    catalogue = read_headers([Path("inc"), Path("inc/a.h")])
    assert (catalogue.headers, catalogue.declarations["A"].proto.attrs[0].default) == (3, 1)
    assert list(map(str, catalogue.notes)) == [
        "inc/deep/c.h:1: A differs from its first declaration, inc/a.h:1, which is used"
    ]


def test_printed_prototypes_read_back():
    protos = [op.proto for op in operators().values() if op.has_function]
    catalogue = read("\n".join(map(declaration_of, protos)))
    assert (catalogue.errors, catalogue.notes) == ([], [])
    for ours in protos:
        theirs = catalogue.declarations[ours.name].proto
        for part in ("inputs", "outputs", "attrs", "subgraphs"):
            assert list(getattr(theirs, part)) == list(getattr(ours, part))


PIECES = [
    *"(){},.\"'\\\n#/*-",
    "REG_OP(",
    "REG_OP(A)",
    ".OP_END_FACTORY_REG(A)",
    ".INPUT(x,",
    ".OUTPUT(x,",
    ".OUTPUT(_,",
    ".GRAPH(x)",
    ".ATTR(x,",
    "Int,",
    "String,",
    "ListInt,",
    "Tensor,",
    "\n#define x",
    "\n#if",
    "\n#else",
    "##",
    "1",
    '"',
    "x",
    "\0",
    "中",
    " ",
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), st.text(max_size=20))
def test_any_text_gives_remarks_or_valid_source(clauses, comment):
    declarations = read(f"/*{comment}*/" + op(clauses) + "*/" + op("", "Sound")).declarations
    assume(declarations)
    for name, text in package_files(declarations).items():
        compile(text, name, "exec")
