//! Compiles the shim and links the static libibverbs, both found through pkg-config.

fn main() {
    let mut search = pkg_config::Config::new();
    search.statik(true);
    let found = search
        .clone()
        .cargo_metadata(false)
        .probe("libibverbs")
        .unwrap_or_else(|error| {
            panic!("no static libibverbs: build with `ci/nox -s wheel`, which supplies it\n{error}")
        });

    // The shim comes first on the link line, since it refers to the archives.
    println!("cargo:rerun-if-changed=src/shim.c");
    cc::Build::new()
        .file("src/shim.c")
        .includes(&found.include_paths)
        .compile("ferrule_verbs_shim");
    search.probe("libibverbs").expect("found a moment ago");

    println!("cargo:rustc-env=RDMA_CORE_VERSION={}", found.version);
}
