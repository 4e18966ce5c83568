//! Errors that know their place in the file.

use toml::Spanned;

/// A problem, and the offset of the value or table that has it.
pub(super) struct LocatedError(pub usize, pub String);

pub(super) trait Located<T> {
    fn at<V>(self, place: &Spanned<V>) -> Result<T, LocatedError>;
}

impl<T> Located<T> for Result<T, String> {
    fn at<V>(self, place: &Spanned<V>) -> Result<T, LocatedError> {
        self.map_err(|problem| LocatedError(place.span().start, problem))
    }
}
