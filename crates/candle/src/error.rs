//! Carries gpuferry's errors inside candle's.

use candle_core::Error;

pub fn into_candle(error: gpuferry::Error) -> Error {
    Error::Cuda(Box::new(error)).bt()
}

/// The error of gpuferry's that caused this one, which says where it happened and whether to try
/// again. `None` if the error is candle's own, or if the tensors were refused before gpuferry saw them.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// use gpuferry_candle::gpuferry::{Ferry, Route};
/// use gpuferry_candle::{TensorFerry, ferry_error};
///
/// let x = Tensor::new(&[1_f32], &Device::new_cuda_with_stream(0)?)?;
/// // This route stays within one GPU.
/// let forced = TensorFerry::new(Ferry::new()?.with_route(Route::Local));
/// let error = forced.to_device(&x, &Device::new_cuda(1)?).unwrap_err();
/// assert_eq!(ferry_error(&error).and_then(|cause| cause.gpu()), Some(1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn ferry_error(error: &Error) -> Option<&gpuferry::Error> {
    match error {
        Error::Cuda(cause) => cause.downcast_ref(),
        Error::WithBacktrace { inner, .. }
        | Error::WithPath { inner, .. }
        | Error::Context { inner, .. } => ferry_error(inner),
        // What candle's `Context` trait makes of a failed `Result`.
        Error::WrappedContext { wrapped, .. } => ferry_error(wrapped.downcast_ref()?),
        _ => None,
    }
}
