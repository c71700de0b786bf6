"""`#if` and macros. The expected branches are those that GCC's `cpp` takes."""

from pathlib import Path

import pytest

from ge_builder.codegen.headers import read_headers

DEFINES = "#define VER 5\n#define OFF 0\n#define ALIAS VER\n#define MAX(a, b) ((a) > (b) ? (a) : (b))\n"
TRUE = [
    "VER >= 3",
    "0 || 1",
    "defined(VER) || defined(NO)",
    "defined OFF && !OFF",
    "!defined(NO) && (ALIAS == 5)",
    "MAX(MAX(1, VER), 2) == 5",
    "1 + 2 * 3 == 7 && -7 / 2 == -3 && -7 % 2 == -1",
    "(VER >> 2 | 0x10 ^ 010) == 25UL",
    "1 || 1 / OFF",
    "not false and 'a' == 97",
]
FALSE = ["VER < 3", "defined(NO) && defined(VER)", "!defined(NO) && OFF", "VER != ALIAS", "OFF ? 1 : 2 > 3", "~VER & 4"]


def prototype(body, name="A"):
    return f"REG_OP({name})\n.INPUT(x, TensorType({{DT_FLOAT}}))\n{body}\n.OP_END_FACTORY_REG({name})\n"


def branches(condition):
    return f"#if {condition}\n.ATTR(a, Int, 1)\n#else\n.ATTR(a, Int, 0)\n#endif"


def read(text):
    Path("a.h").write_text(text)
    return read_headers([Path("a.h")])


def default(catalogue):
    return catalogue.declarations["A"].proto.attr["a"].default


@pytest.mark.parametrize("condition", TRUE + FALSE)
def test_a_condition_in_a_prototype_takes_the_compilers_branch(condition):
    catalogue = read(DEFINES + prototype(branches(condition)))
    assert (default(catalogue), catalogue.notes, catalogue.errors) == (condition in TRUE, [], [])


@pytest.mark.parametrize(
    "defines",
    [
        "#define N 2\n#ifndef N\n#define N 1\n#endif",
        "#if VER > 3\n#define N 2\n#else\n#define N 1\n#endif",
        "#define N 2\n#ifdef NO\n#undef N\n#endif",
        "#if VER > 9\n#define N 0\n#elif VER > 3\n#define N 2\n#elif VER > 1\n#define N 1\n#endif",
    ],
)
def test_a_macro_is_what_the_compilers_branch_makes_it(defines):
    assert default(read(f"{DEFINES}{defines}\n" + prototype(".ATTR(a, Int, N)"))) == 2
    assert default(read(f"{DEFINES}{defines}\n" + prototype(branches("N == 2")))) == 1


def test_of_two_declarations_the_compilers_counts_and_no_operator_is_lost():
    old, new = (prototype(f".ATTR(a, Int, {value})") for value in (1, 2))
    catalogue = read(f"{DEFINES}#if VER < 3\n{old}{prototype('', 'B')}#else\n{new}#endif\n")
    assert (default(catalogue), set(catalogue.declarations)) == (2, {"A", "B"})


def test_what_cannot_be_told_is_said():
    (note,) = read(prototype(branches("ELSEWHERE > 2"))).notes
    assert str(note) == "a.h:3: A: this #if takes ELSEWHERE for 0, since this file does not define it"
    for condition in ("__has_include(<x.h>)", "1 / 0", "1 +", "-1 < 1u", "(" * 5000):
        catalogue = read(prototype(branches(condition)) + prototype("", "B"))
        assert set(catalogue.declarations) == {"B"} and "can't be worked out" in str(*catalogue.errors)


GROWING = {
    "pasting": "#define D0(x) x##x\n" + "".join(f"#define D{k + 1}(x) D{k}(x##x)\n" for k in range(38)) + "D38(a)\n",
    "doubling": "#define D0 a\n" + "".join(f"#define D{k + 1} D{k} D{k}\n" for k in range(38)) + "D38\n",
    "a wide call": f"#define W(x) {'x ' * 9000}\nW({'a ' * 9000})\n",
    "nested calls": f"#define F(x) x\n{'F(' * 9000}{')' * 9000}\n",
}
LONG = {
    "unclosed calls": "#define F(x) x\n" + "F(\n" * 20000,
    "unclosed text": '"' + '\\"' * 60000 + "\n",
    "nested blocks": "#if 1\nx\n" * 10000,
    "comments": "// a line\n" * 60000,
}


@pytest.mark.parametrize("name", GROWING | LONG)
def test_a_small_header_takes_little_work_and_what_follows_is_read(name):
    catalogue = read((GROWING | LONG)[name] + prototype(""))
    assert set(catalogue.declarations) == {"A"}
    assert ["grow too large" in note.text for note in catalogue.notes] == [True] * (name in GROWING)


@pytest.mark.parametrize(("count", "pattern"), [(1500, '"T{0}"'), (60, 'TensorType({{"T{0}", "T{0}"}})')])
def test_long_chains_and_trees_of_datatypes_resolve(count, pattern):
    links = "".join(f".DATATYPE(T{k}, {pattern.format(k + 1)})\n" for k in range(count))
    catalogue = read(prototype(f'.OUTPUT(y, "T0")\n{links}.DATATYPE(T{count}, TensorType({{DT_INT8}}))'))
    assert [dtype.name for dtype in catalogue.declarations["A"].proto.outputs[0].dtypes] == ["DT_INT8"]
