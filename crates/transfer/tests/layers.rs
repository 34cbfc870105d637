//! The core, which is every file directly in `src/`, names no backend.

use std::fs;
use std::path::Path;

#[test]
fn the_core_names_no_backend() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut checked = 0;
    for entry in fs::read_dir(source).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() || path.ends_with("lib.rs") {
            continue;
        }
        let text = fs::read_to_string(&path).unwrap();
        for line in text.lines().filter(|line| !line.trim().starts_with("//")) {
            for backend in ["local::", "tcp::", "control::", "ferrule_zmq_sys"] {
                assert!(!line.contains(backend), "{}: {line}", path.display());
            }
        }
        checked += 1;
    }
    assert!(checked > 10);
}
