"""The check of the Rust crates' layers finds each way of writing an import, and nothing else."""

import pytest
from check_crates import main, problems

LIB = "mod low; mod high; pub use high::High; pub use high::inner as renamed; pub use high::globbed::*;"
HIGH = "pub struct High; pub mod inner { pub fn run() {} } pub mod globbed { pub const LIMIT: u8 = 1; }"


@pytest.fixture
def check(tmp_path):
    def write_and_check(files):
        for name, source in files.items():
            file = tmp_path / "src" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source)
        return problems(tmp_path)

    return write_and_check


@pytest.mark.parametrize(
    "low",
    [
        pytest.param("use crate::high::High;", id="plain"),
        pytest.param("use super::high;", id="super"),
        pytest.param("use crate::{low::{self, Low as _}, high::{inner::{run}},};", id="nested-groups"),
        pytest.param("use {std::fmt, crate::high::*};", id="glob"),
        pytest.param("use crate::High;", id="re-export"),
        pytest.param("use crate::renamed::run;", id="renamed-re-export"),
        pytest.param("use crate::LIMIT;", id="glob-re-export"),
        pytest.param("use crate::*; fn f() { renamed::run() }", id="through-a-glob"),
        pytest.param("fn f() { crate::high::inner::run::<u8>() }", id="inline"),
        pytest.param('fn f() { format!("{}", crate::LIMIT) }', id="in-a-macro"),
        pytest.param("mod deep { use super::super::High; }", id="from-an-inline-module"),
        pytest.param("#[cfg(test)] mod tests { fn f() {} } use crate::High;", id="after-the-tests"),
        pytest.param("struct S { #[cfg(test)] a: u8 } use crate::High;", id="after-a-test-field"),
        pytest.param("""fn f<'a>(_: &'a u8) { '"'; crate::High; "" }""", id="after-a-quote-character"),
    ],
)
def test_a_layer_may_not_import_from_a_later_one(check, low):
    [problem] = check({"lib.rs": LIB, "low.rs": low, "high.rs": HIGH})
    assert "declares `low` before `high`" in problem
    assert "low.rs uses" in problem


@pytest.mark.parametrize(
    "low",
    [
        pytest.param("/// See [`crate::High`].\n/* use crate::High; */", id="comments"),
        pytest.param(r'const A: [&str; 2] = ["\" crate::High", r#"" crate::High"#];', id="strings"),
        pytest.param("#[cfg(test)] #[allow(x)] mod tests { use crate::High; }", id="test-module"),
        pytest.param("#[cfg(test)] mod tests; #[cfg(test)] use crate::{High};", id="test-items"),
        pytest.param("use other::high::High; use ::high::High as H; use log::log;", id="other-crates"),
        pytest.param("pub(in crate::high) fn f() -> impl Sized + use<> {}", id="no-import"),
    ],
)
def test_what_is_not_an_import_is_ignored(check, low):
    assert check({"lib.rs": LIB, "low.rs": low, "high.rs": f"use crate::low::Low; {HIGH}"}) == []


@pytest.mark.parametrize(
    ("files", "members"),
    [
        pytest.param(
            {"a/x.rs": "use super::y::Y;", "a/y.rs": "use crate::a::x::X;"},
            ["a/x.rs", "a/y.rs"],
            id="siblings",
        ),
        pytest.param(
            {"a/x.rs": "use super::Y;", "a/y.rs": "use crate::X;"},
            ["a/x.rs", "a/y.rs"],
            id="through-re-exports",
        ),
        pytest.param({"a/x.rs": "use super::Parent;"}, ["a/x.rs", "a/mod.rs"], id="child-and-parent"),
        pytest.param({"a/x.rs": "use crate::Root;"}, ["a/x.rs", "lib.rs"], id="child-and-root"),
        pytest.param(
            {
                "a/x.rs": "mod p; mod q;",
                "a/x/p.rs": "use crate::a::Y;",
                "a/x/q.rs": "",
                "a/y.rs": "use super::x::q::Q;",
            },
            ["a/x/p.rs", "a/y.rs"],
            id="a-folder-and-its-sibling",
        ),
    ],
)
def test_a_circle_is_named_with_its_imports(check, files, members):
    crate = {
        "lib.rs": "mod a; pub use a::X; struct Root;",
        "a/mod.rs": "mod x; mod y; pub use self::x::X; pub use y::Y; struct Parent;",
        "a/x.rs": "",
        "a/y.rs": "",
    }
    assert check(crate | {"a/x.rs": "use super::Y;"}) == []
    [problem] = check(crate | files)
    assert problem.startswith("An import circle")
    assert [member for member in members if f"{member} uses" not in problem] == []


def test_the_command_fails_on_a_problem_or_on_a_folder_without_a_crate(check, tmp_path):
    assert main([str(tmp_path)]) == 1
    check({"main.rs": "mod a {} mod b { use crate::a::A; }"})
    assert main([str(tmp_path)]) == 0
    check({"main.rs": "mod b { use crate::a::A; } mod a {}"})
    assert main([str(tmp_path)]) == 1
