//! Imports point one way, as docs/internals/architecture.md draws them.

use std::path::Path;

use crate::imports::{self, Imports};

/// From the bottom up. A file belongs to the longest of these that its path starts with, and may import only from that
/// and from earlier rows.
const LAYERS: [&[&str]; 19] = [
    &["base"],
    &["tensor"],
    &["tensor/cpu", "tensor/cuda"],
    &["tensor/backend", "io"],
    &["graph"],
    &["graph/runtime"],
    &["flux/nn"],
    &["flux/models", "verify"],
    &["api"],
    &["store", "boxes"],
    &["expand", "config"],
    &["engine/resolve"],
    &["engine/plan"],
    &["engine/execute"],
    &["engine"],
    &["json", "pool"],
    &["remote"],
    &["batch", "serve"],
    &["cli"],
];

fn imports_in(folder: &str) -> Imports {
    imports::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder))
}

/// Returns its row, and its name there.
fn layer_of(module: &str) -> (usize, &'static str) {
    let all = LAYERS.iter().enumerate().flat_map(|(row, names)| names.iter().map(move |&name| (row, name)));
    let own = all.filter(|(_, name)| Path::new(module).starts_with(name)).max_by_key(|(_, name)| name.len());
    own.unwrap_or_else(|| panic!("{module} is in none of the layers"))
}

#[test]
fn no_file_imports_from_a_layer_above_or_beside_its_own() {
    let imports = imports_in("src");
    assert!(imports["cli/run_local"].contains("engine") && imports["engine"].contains("api/request"));
    let pairs = imports.iter().flat_map(|(module, others)| others.iter().map(move |other| (module, other)));
    let wrong = Vec::from_iter(pairs.filter(|(module, other)| {
        let (own, theirs) = (layer_of(module), layer_of(other));
        own != theirs && own.0 <= theirs.0
    }));
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn no_file_imports_one_that_imports_it_back() {
    for imports in ["src", "sim/src"].map(imports_in) {
        assert!(imports.values().flatten().count() > imports.len());
        assert!(imports::circles(&imports).is_empty(), "{:#?}", imports::circles(&imports));
    }
}

#[test]
fn a_circle_is_found_through_any_kind_of_path() {
    for (back, is_circle) in [
        ("use super::A;", true),
        ("use crate::{a::{self, A}};", true),
        ("use crate::Short;", true),
        ("fn f() { crate::a::g(); }", true),
        ("use crate::a;\nfn f() { a::g(); }", true),
        ("// use super::A;", false),
        ("\n#[cfg(test)]\nmod tests {\n    use crate::a::A;\n}", false),
    ] {
        let files = [
            ("", "pub use a::Short;"),
            ("a", "pub use b::B;\nstruct A(c::C);"),
            ("a/b", back),
            ("a/c", "use super::B;"),
        ];
        let imports = imports::between(&files.map(|(module, text)| (module.into(), text.into())).into());
        assert_eq!(imports::circles(&imports).len(), usize::from(is_circle), "{back}");
    }
}
