fn main() {
    println!("cargo::rerun-if-changed=src/exit_guard.c");
    // As an object: nothing refers to it by name, so the linker would not take it from an archive.
    for object in cc::Build::new()
        .file("src/exit_guard.c")
        .compile_intermediates()
    {
        println!("cargo::rustc-link-arg-cdylib={}", object.display());
    }
}
