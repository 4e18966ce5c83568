//! How a C function is defined, and what all of them share.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::failure::{Failure, INTERNAL_ERROR, Result, SUCCESS};

/// Turns a panic into an error.
pub fn without_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        let message = "gpuferry has panicked; report the message that it has printed";
        Err(Failure::new(INTERNAL_ERROR, message))
    })
}

/// Runs the body of a function that returns an `ncclResult_t`.
pub fn answer(function: &str, body: impl FnOnce() -> Result) -> c_int {
    let Err(failure) = without_panics(body) else {
        return SUCCESS;
    };
    _ = without_panics(|| {
        failure.report(function);
        crate::grouping::note_failure(&failure);
        Ok(())
    });
    failure.code
}

/// A place that the caller has given for a result.
///
/// # Safety
/// `pointer` is null, or may be written.
pub unsafe fn place<'a, T>(pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: as the caller promises.
    unsafe { pointer.as_mut() }
        .ok_or_else(|| Failure::argument("the pointer for its result is null; give it a place"))
}

/// Defines a C function, and its twin with a leading `p`, which NCCL has for profilers.
macro_rules! with_its_twin {
    (fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        /// # Safety
        /// As NCCL's header says of the function of this name.
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe, clippy::too_many_arguments)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller's pointers and streams are as the header demands.
            unsafe { $body }
        }

        const _: () = {
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            #[allow(clippy::too_many_arguments)]
            unsafe extern "C" fn twin($($argument: $type),*) -> $result {
                // SAFETY: the two have the same contract.
                unsafe { $name($($argument),*) }
            }
        };
    };
}

/// Defines C functions that return an `ncclResult_t`. Each body gives a [`Result`].
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        $crate::export::with_its_twin! {
            fn $name($($argument: $type),*) -> std::ffi::c_int {
                $crate::export::answer(stringify!($name), || $body)
            }
        }
    )*};
}

/// The same for functions of a communicator, which is named before `=>`. If NVIDIA's library serves that, the whole call
/// goes there. Otherwise the body is given our [`Rank`](crate::communicator::Rank).
macro_rules! exports_of_a_communicator {
    ($(fn $name:ident($($argument:ident: $type:ty),*) with $handle:ident => $rank:pat, $body:block)*) => {$(
        $crate::export::exports! {
            fn $name($($argument: $type),*) {
                match $crate::communicator::Communicator::of($handle)?.server()? {
                    $crate::communicator::Server::Gpuferry($rank) => $body,
                    &$crate::communicator::Server::Nvidia($handle) => {
                        $crate::nvidia::forward!($name($($argument: $type),*))
                    }
                }
            }
        }
    )*};
}

pub(crate) use {exports, exports_of_a_communicator, with_its_twin};
