const SOURCES: [&str; 2] = ["src/exit_guard.c", "src/own_pid.c"];

fn main() {
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
    }
    // As objects: each replaces a symbol that the linker has already, so it would not take them
    // from an archive.
    for object in cc::Build::new().files(SOURCES).compile_intermediates() {
        println!("cargo::rustc-link-arg-cdylib={}", object.display());
    }
}
