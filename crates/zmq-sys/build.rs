//! Links the static libzmq and libsodium, and compiles the shim that catches C++ exceptions.

fn main() {
    println!("cargo:rerun-if-changed=src/guard.cpp");
    let mut config = pkg_config::Config::new();
    config.statik(true);
    let headers = config.clone().cargo_metadata(false).probe("libzmq");
    let headers = headers.unwrap_or_else(|error| {
        panic!(
            "no static libzmq was found; build with `ferrule-tools wheel`, which makes it: {error}"
        )
    });
    // The shim goes on the link line before the archives that it calls.
    cc::Build::new()
        .cpp(true)
        .cpp_link_stdlib(None)
        .includes(&headers.include_paths)
        .file("src/guard.cpp")
        .compile("ferrule_zmq_guard");
    config.probe("libzmq").expect("libzmq was found just above");
    println!("cargo:rustc-link-lib=c++");
}
