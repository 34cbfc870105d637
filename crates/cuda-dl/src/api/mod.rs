//! Every type, constant and function taken from NVIDIA's headers, under NVIDIA's names.
//!
//! The macros also record what they declare, and a test compiles that record against the headers.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

/// What one library's module declares.
pub struct Declarations {
    /// Symbol, result type and argument types, as Rust spells them.
    pub functions: &'static [(&'static str, &'static str, &'static [&'static str])],
    /// C expressions (constants, sizes and offsets), each with the value that is relied on.
    pub values: Vec<(&'static str, i64)>,
}

macro_rules! types {
    ($($name:ident = $rust:ty;)*) => {
        $(pub type $name = $rust;)*
        const TYPES: &[(&str, i64)] = &[$(
            (concat!("sizeof(", stringify!($name), ")"), size_of::<$rust>() as i64),
            (concat!("alignof(", stringify!($name), ")"), align_of::<$rust>() as i64),
        )*];
    };
}

macro_rules! constants {
    ($($name:ident: $rust:ty = $value:expr;)*) => {
        $(pub const $name: $rust = $value;)*
        const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

/// Declares `Api`. A function after `optional` may be missing from an older library.
macro_rules! functions {
    (
        $(fn $name:ident($($argument:ty),*) -> $result:ty;)*
        $(optional fn $extra:ident($($extra_argument:ty),*) -> $extra_result:ty;)*
    ) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            $(pub $extra: Option<unsafe extern "C" fn($($extra_argument),*) -> $extra_result>,)*
        }

        impl Api {
            pub fn bind(library: &$crate::library::Library) -> $crate::Result<Self> {
                // SAFETY: each field has the type that NVIDIA's header gives its symbol.
                unsafe {
                    Ok(Self {
                        $($name: library.function(stringify!($name))?,)*
                        $($extra: library.function(stringify!($extra)).ok(),)*
                    })
                }
            }
        }

        const FUNCTIONS: &[(&str, &str, &[&str])] = &[
            $((stringify!($name), stringify!($result), &[$(stringify!($argument)),*]),)*
            $((stringify!($extra), stringify!($extra_result), &[$(stringify!($extra_argument)),*]),)*
        ];
    };
}

pub mod cuda;
pub mod nccl;

/// By header.
pub fn declarations() -> [(&'static str, Declarations); 2] {
    [
        ("cuda.h", cuda::declarations()),
        ("nccl.h", nccl::declarations()),
    ]
}
