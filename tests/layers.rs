//! No module imports one that imports it back, however long the way round, and no layer imports one above it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree};

/// The folders of `src`, from the top down. Each uses only those below it.
const PROGRAM_LAYERS: &[&str] = &[
    "cli", "serve", "admin", "table", "sign_in", "batches", "bills", "fleet", "tenants", "records", "redis", "process",
    "config",
];

/// A path from a crate's root.
type Module = Vec<String>;
/// For each module, those beside it that it imports.
type Imports = BTreeMap<Module, BTreeSet<Module>>;
/// The names in each layer, from the top down.
type Layers = Vec<Vec<String>>;

/// Every path that a file names, outside its tests.
#[derive(Default)]
struct Paths(Vec<Module>);

impl Paths {
    fn of(file: &syn::File) -> Vec<Module> {
        let mut paths = Self::default();
        paths.visit_file(file);
        paths.0
    }

    fn add_tree(&mut self, prefix: Module, tree: &UseTree) {
        let with = |name: &syn::Ident| [prefix.clone(), vec![name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_tree(with(&path.ident), &path.tree),
            UseTree::Group(group) => {
                for item in &group.items {
                    self.add_tree(prefix.clone(), item);
                }
            }
            UseTree::Name(name) => self.0.push(with(&name.ident)),
            UseTree::Rename(rename) => self.0.push(with(&rename.ident)),
            UseTree::Glob(_) => self.0.push(prefix),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_tree(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, _tests: &ItemMod) {}
}

/// The files of one crate, without those that hold only tests.
struct Crate(BTreeMap<Module, syn::File>);

impl Crate {
    fn read(root: &Path) -> Self {
        let mut files = BTreeMap::new();
        for entry in walkdir::WalkDir::new(root) {
            let path = entry.unwrap().into_path();
            let relative = path.strip_prefix(root).unwrap().to_str().unwrap();
            let Some(name) = relative.strip_suffix(".rs") else { continue };
            let module: Module = name.split('/').filter(|part| *part != "mod").map(str::to_owned).collect();
            if !module.iter().any(|part| part.ends_with("tests") || part == "testing") {
                let code = std::fs::read_to_string(&path).unwrap();
                files.insert(module, syn::parse_file(&code).unwrap());
            }
        }
        assert!(!files.is_empty(), "{} has no code", root.display());
        Self(files)
    }

    /// An import counts between the two modules that lie side by side in the deepest folder that holds both ends.
    fn imports(&self) -> Imports {
        let exports = self.exports();
        let mut imports = Imports::new();
        for (module, file) in &self.0 {
            for path in Paths::of(file) {
                let Some(target) = from_root(module, &path) else { continue };
                let target = target.first().and_then(|name| exports.get(name)).unwrap_or(&target);
                let shared = module.iter().zip(target).take_while(|(own, other)| own == other).count();
                if let Some(from) = module.get(..=shared)
                    && let Some(to) = target.get(..=shared)
                    && self.0.contains_key(to)
                {
                    imports.entry(from.to_vec()).or_default().insert(to.to_vec());
                }
            }
        }
        imports
    }

    /// Where each name that `lib.rs` takes from a module comes from, so that `crate::Name` hides no import.
    fn exports(&self) -> BTreeMap<String, Module> {
        let mut exports = BTreeMap::new();
        let Some(lib) = self.0.get(&vec!["lib".to_owned()]) else { return exports };
        for mut path in Paths::of(lib) {
            path.retain(|part| part != "self");
            if path.len() > 1 && self.0.contains_key(&path[..1]) {
                exports.insert(path[path.len() - 1].clone(), path);
            }
        }
        exports
    }

    /// What is left once every module that imports nothing, or that nothing imports, has been peeled away.
    fn in_cycles(&self) -> Vec<String> {
        let mut imports = self.imports();
        loop {
            let before = imports.clone();
            imports.retain(|from, to| {
                let imports_any = to.iter().any(|to| before.contains_key(to));
                let is_imported = before.values().any(|to| to.contains(from));
                imports_any && is_imported
            });
            if imports.len() == before.len() {
                return imports.keys().map(|module| module.join("::")).collect();
            }
        }
    }

    /// Every import of a higher layer, and every top-level module that is in no layer.
    fn against_layers(&self, layers: &Layers) -> Vec<String> {
        let depth = |name: &String| layers.iter().position(|layer| layer.contains(name));
        let imports = self.imports();
        let mut faults = Vec::new();
        for module in self.0.keys() {
            let [from] = &module[..] else { continue };
            if from == "lib" || from == "main" {
                continue;
            }
            let Some(own_depth) = depth(from) else {
                faults.push(format!("{from} is in no layer"));
                continue;
            };
            for to in imports.get(module).into_iter().flatten() {
                if depth(&to[0]).is_some_and(|depth| depth < own_depth) {
                    faults.push(format!("{from} imports {}, which is above it", to[0]));
                }
            }
        }
        faults
    }
}

/// `None` unless `path`, as `module` names it, starts with `crate` or `super`.
fn from_root(module: &[String], path: &[String]) -> Option<Module> {
    if path.first()? == "crate" {
        return Some(path[1..].to_vec());
    }
    match path.iter().take_while(|part| *part == "super").count() {
        0 => None,
        up => Some([&module[..module.len() - up], &path[up..]].concat()),
    }
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn one_in_each_layer(names: &[&str]) -> Layers {
    names.iter().map(|name| vec![name.to_string()]).collect()
}

/// The first column of the table that opens `shard/src/lib.rs`. The modules that are named below the table
/// are the lowest layer.
fn shard_layers() -> Layers {
    let quoted = |text: &str| Vec::from_iter(text.split('`').skip(1).step_by(2).map(str::to_owned));
    let code = std::fs::read_to_string(in_repository("shard/src/lib.rs")).unwrap();
    let comment = code.lines().map_while(|line| line.strip_prefix("//!"));
    let mut layers = Layers::new();
    let mut lowest = Vec::new();
    for line in comment.skip_while(|line| !line.contains('|')) {
        match line.split('|').nth(1) {
            Some(first_cell) => layers.push(quoted(first_cell)),
            None => lowest.extend(quoted(line)),
        }
    }
    layers.push(lowest);
    layers
}

fn crate_of(files: &[(&str, &str)]) -> Crate {
    let root = tempfile::tempdir().unwrap();
    for (name, code) in files {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, code).unwrap();
    }
    Crate::read(root.path())
}

#[test]
fn no_crate_has_an_import_cycle() {
    for root in ["src", "shard/src", "scheduler/src", "loadgen/src", "bench/src", "host/src"] {
        assert_eq!(Crate::read(&in_repository(root)).in_cycles(), [""; 0], "in {root}");
    }
}

#[test]
fn the_shards_layers_use_only_those_below() {
    let shard = Crate::read(&in_repository("shard/src"));
    assert!(shard.imports().len() > 10);
    assert_eq!(shard.against_layers(&shard_layers()), [""; 0]);
}

#[test]
fn the_programs_layers_use_only_those_below() {
    let program = Crate::read(&in_repository("src"));
    assert!(program.imports().len() > 10);
    assert_eq!(program.against_layers(&one_in_each_layer(PROGRAM_LAYERS)), [""; 0]);
}

#[test]
fn a_cycle_through_a_folder_is_found() {
    let files = [
        ("a/mod.rs", ""),
        ("a/inner.rs", "use crate::{b::B};"),
        ("b.rs", "fn f() { super::a::g() }"),
        ("c.rs", "use crate::b;"),
    ];
    assert_eq!(crate_of(&files).in_cycles(), ["a", "b"]);
}

#[test]
fn an_upward_import_is_found_even_through_the_crates_root() {
    let files = [
        ("lib.rs", "pub use top::Top;"),
        ("top.rs", ""),
        ("middle.rs", "use crate::Top;"),
        ("bottom/mod.rs", ""),
        ("bottom/inner.rs", "use crate::middle::Middle;"),
        ("stray.rs", ""),
    ];
    let code = crate_of(&files);
    assert_eq!(
        code.against_layers(&one_in_each_layer(&["top", "middle", "bottom"])),
        ["bottom imports middle, which is above it", "middle imports top, which is above it", "stray is in no layer"]
    );
    assert_eq!(code.against_layers(&one_in_each_layer(&["bottom", "middle", "top", "stray"])), [""; 0]);
}
