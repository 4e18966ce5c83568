//! Declares a C library's functions and constants, and looks the functions up at run time.
//!
//! Each macro also makes a test, which compares what it declares with cudarc's bindings.

/// Declares a struct of C functions that return an `int`, and how to fill it from a library.
macro_rules! c_functions {
    (
        $api:ident { $($name:ident($($argument:ty),*);)* }
        optional { $($maybe:ident($($maybe_argument:ty),*) -> $result:ty;)* }
    ) => {
        #[allow(non_snake_case)]
        pub(in crate::driver) struct $api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> std::ffi::c_int,)*
            $(pub $maybe: Option<unsafe extern "C" fn($($maybe_argument),*) -> $result>,)*
        }

        impl $api {
            /// The error names a function that is missing. On success the library stays loaded
            /// for good, since a GPU library's threads outlive any handle to it.
            ///
            /// # Safety
            /// The library's functions of these names have these signatures.
            pub(super) unsafe fn resolve(library: libloading::Library) -> Result<Self, &'static str> {
                // SAFETY: the caller vouches for the signatures, and the library is never closed.
                let api = unsafe {
                    Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)*
                        $($maybe: library.get(stringify!($maybe)).ok().map(|symbol| *symbol),)*
                    }
                };
                std::mem::forget(library);
                Ok(api)
            }
        }

        #[test]
        fn every_signature_is_cudarcs() {
            $($crate::driver::abi::assert_same_signature!($name($($argument),*) -> std::ffi::c_int);)*
            $($crate::driver::abi::assert_same_signature!($maybe($($maybe_argument),*) -> $result);)*
        }
    };
}
pub(super) use c_functions;

/// Declares constants, each with the name that the C header gives it.
macro_rules! c_constants {
    ($($name:ident: $type:ty = $value:literal as $($theirs:ident)::+;)*) => {
        $(pub(in crate::driver) const $name: $type = $value;)*

        #[test]
        fn every_constant_is_cudarcs() {
            $(assert_eq!($name as i64, $crate::driver::abi::sys::$($theirs)::+ as i64, stringify!($name));)*
        }
    };
}
pub(super) use c_constants;

/// Declares `#[repr(C)]` structs. Each struct and field has the name that the C header gives it.
/// A struct marked `prefix` is the start of one that later releases have extended.
macro_rules! c_structs {
    ($(
        $(#[$attribute:meta])*
        $name:ident as $theirs:ident $($prefix:ident)? { $($field:ident: $type:ty as $their_field:ident,)* }
    )*) => {
        $(
            $(#[$attribute])*
            #[repr(C)]
            pub(in crate::driver) struct $name { $(pub $field: $type,)* }

            #[cfg(test)]
            $crate::driver::abi::c_types! { stringify!($theirs) => $name, $crate::driver::abi::sys::$theirs; }
        )*

        #[test]
        fn every_struct_is_cudarcs() {
            $($crate::driver::abi::assert_same_layout!($name as $theirs $($prefix)? { $($field as $their_field),* });)*
        }
    };
}
pub(super) use c_structs;

/// Why a library could not be opened, in the dynamic loader's own words.
pub(super) fn describe(error: &libloading::Error) -> String {
    match std::error::Error::source(error) {
        Some(cause) => cause.to_string(),
        None => error.to_string(),
    }
}
