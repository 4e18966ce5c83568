//! A batch's buffers, whose types are all different.

use std::any::Any;

use bytemuck::Pod;

use crate::error::Result;
use crate::memory::{Destination, Lender, Region, Source, Within};

pub(super) trait Held: Send {
    fn bytes(&mut self) -> usize;
    fn lend<'a>(&'a mut self, lender: &Lender<'a>) -> Result<Region<'a>>;
    fn as_any(&self) -> &dyn Any
    where
        Self: 'static;
    fn as_any_mut(&mut self) -> &mut dyn Any
    where
        Self: 'static;
    fn into_any(self: Box<Self>) -> Box<dyn Any>
    where
        Self: 'static;
}

/// A buffer, with the calls that suit the way in which it was added.
pub(super) struct Holder<B> {
    buffer: B,
    bytes: fn(&mut B) -> usize,
    lend: for<'a> fn(&'a mut B, &Lender<'a>) -> Result<Region<'a>>,
}

impl<B> Holder<B> {
    pub fn source<T>(buffer: B) -> Self
    where
        B: Source<T>,
    {
        Self {
            buffer,
            bytes: |buffer| buffer.element_count(Within) * size_of::<T>(),
            lend: |buffer, lender| B::lend(buffer, lender),
        }
    }

    pub fn destination<T>(buffer: B) -> Self
    where
        B: Destination<T>,
    {
        Self {
            lend: |buffer, lender| buffer.lend_mut(lender),
            ..Self::source(buffer)
        }
    }

    pub fn host_source<T: Pod>(buffer: B) -> Self
    where
        B: AsRef<[T]>,
    {
        Self {
            buffer,
            bytes: |buffer| size_of_val(B::as_ref(buffer)),
            lend: |buffer, _| {
                let elements = B::as_ref(buffer);
                Ok(Region::of_slice(
                    elements.as_ptr().cast(),
                    size_of_val(elements),
                ))
            },
        }
    }

    pub fn host_destination<T: Pod>(buffer: B) -> Self
    where
        B: AsMut<[T]>,
    {
        Self {
            buffer,
            bytes: |buffer| size_of_val(B::as_mut(buffer)),
            lend: |buffer, _| {
                let elements = B::as_mut(buffer);
                let bytes = size_of_val(elements);
                Ok(Region::of_slice(elements.as_mut_ptr().cast(), bytes))
            },
        }
    }
}

impl<B: Send> Held for Holder<B> {
    fn bytes(&mut self) -> usize {
        (self.bytes)(&mut self.buffer)
    }

    fn lend<'a>(&'a mut self, lender: &Lender<'a>) -> Result<Region<'a>> {
        (self.lend)(&mut self.buffer, lender)
    }

    fn as_any(&self) -> &dyn Any
    where
        Self: 'static,
    {
        &self.buffer
    }

    fn as_any_mut(&mut self) -> &mut dyn Any
    where
        Self: 'static,
    {
        &mut self.buffer
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any>
    where
        Self: 'static,
    {
        Box::new(self.buffer)
    }
}
