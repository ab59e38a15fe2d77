//! The programs are in `examples/`. This library only compiles the manual's Rust, as doctests.

macro_rules! manual {
    ($($name:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../../../", $path))]
        mod $name {}
    )*};
}

manual! {
    core_alone: "docs/core.md",
    effect: "docs/effect.md",
    embedding: "docs/embedding.md",
    models: "docs/models.md",
    plugins: "docs/plugins.md",
    processes: "docs/processes.md",
    readme: "README.md",
    storage: "docs/storage.md",
}
