//! Element types, named as NumPy and PyTorch name them, from each protocol's own spelling.

use std::fmt;

use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::failure::{Failure, Outcome};

#[derive(Clone, PartialEq, Eq)]
pub struct DType {
    kind: Kind,
    pub bytes: usize,
}

#[derive(Clone, PartialEq, Eq)]
enum Kind {
    /// Its name is this and its bits.
    Number(&'static str),
    Bool,
    /// Known only by its spelling, such as a structure or a big-endian number.
    Other(String),
}

/// DLPack's type codes from 7 on.
const FLOAT8_NAMES: [&str; 8] = [
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
];
const NUMBER_KINDS: [&str; 5] = ["int", "uint", "float", "bfloat", "complex"];

fn holds_objects() -> Failure {
    Failure::argument(
        "its elements are Python objects, which cannot be copied as bytes; use an array of numbers",
    )
}

impl DType {
    pub const BYTE: Self = Self {
        kind: Kind::Number("uint"),
        bytes: 1,
    };

    pub fn is_byte(&self) -> bool {
        self.bytes == 1 && matches!(self.kind, Kind::Number("int" | "uint"))
    }

    pub fn from_dlpack(code: u8, bits: u8, lanes: u16) -> Outcome<Self> {
        let element_bits = usize::from(bits) * usize::from(lanes);
        if element_bits == 0 || element_bits % 8 != 0 {
            return Err(Failure::argument(format!(
                "its elements have {element_bits} bits; view it as bytes"
            )));
        }
        let kind = match (code, lanes) {
            (0, 1) => Kind::Number("int"),
            (1, 1) => Kind::Number("uint"),
            (2, 1) => Kind::Number("float"),
            (4, 1) => Kind::Number("bfloat"),
            (5, 1) => Kind::Number("complex"),
            (6, 1) => Kind::Bool,
            (7..=14, 1) => Kind::Other(FLOAT8_NAMES[usize::from(code) - 7].into()),
            _ => Kind::Other(format!("DLPack's type {code} of {lanes} x {bits} bits")),
        };
        Ok(Self {
            kind,
            bytes: element_bits / 8,
        })
    }

    /// From the array interface's, such as `<f4`.
    pub fn from_typestr(text: &str) -> Outcome<Self> {
        let malformed = || {
            Failure::argument("its `typestr` is not like '<f4'; fix its `__cuda_array_interface__`")
        };
        let (order, rest) = text.split_at_checked(1).ok_or_else(malformed)?;
        let (letter, size) = rest.split_at_checked(1).ok_or_else(malformed)?;
        if letter == "O" {
            return Err(holds_objects());
        }
        // A time has its unit after its size, and text counts characters of four bytes.
        let count: u32 = size
            .split('[')
            .next()
            .unwrap_or(size)
            .parse()
            .map_err(|_| malformed())?;
        let bytes = count as usize * if letter == "U" { 4 } else { 1 };
        let kind = match letter {
            _ if order == ">" && bytes > 1 => Kind::Other(text.into()),
            "i" => Kind::Number("int"),
            "u" => Kind::Number("uint"),
            "f" => Kind::Number("float"),
            "c" => Kind::Number("complex"),
            "b" => Kind::Bool,
            _ => Kind::Other(text.into()),
        };
        Ok(Self { kind, bytes })
    }

    /// From the buffer protocol's, which is the `struct` module's.
    pub fn from_format(format: &str, bytes: usize) -> Outcome<Self> {
        // A structure's field names lie between colons.
        if format
            .split(':')
            .step_by(2)
            .any(|codes| codes.contains('O'))
        {
            return Err(holds_objects());
        }
        let kind = match format.trim_start_matches(['@', '=', '<']) {
            "b" | "h" | "i" | "l" | "q" | "n" => Kind::Number("int"),
            "B" | "c" | "H" | "I" | "L" | "Q" | "N" => Kind::Number("uint"),
            "e" | "f" | "d" => Kind::Number("float"),
            "Zf" | "Zd" | "F" | "D" => Kind::Number("complex"),
            "?" => Kind::Bool,
            _ => Kind::Other(format!("'{format}'")),
        };
        Ok(Self { kind, bytes })
    }

    /// From a name such as `float32` or `torch.float32`.
    pub fn from_name(name: &str) -> Outcome<Self> {
        let name = name.rsplit('.').next().unwrap_or(name);
        for kind in NUMBER_KINDS {
            for bytes in [1, 2, 4, 8, 16] {
                let dtype = Self {
                    kind: Kind::Number(kind),
                    bytes,
                };
                if dtype.to_string() == name {
                    return Ok(dtype);
                }
            }
        }
        Err(Failure::argument(
            "`dtype` names no type of number; give one such as \"float32\" or \"bfloat16\"",
        ))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Number(kind) => write!(f, "{kind}{}", 8 * self.bytes),
            Kind::Bool => f.write_str("bool"),
            Kind::Other(name) => f.write_str(name),
        }
    }
}

/// From a name, from NumPy's or PyTorch's dtype, or from a class such as `numpy.float32`.
pub fn named_dtype(dtype: &Bound<PyAny>) -> Outcome<DType> {
    let name = match dtype.cast::<PyType>() {
        Ok(class) => class.name()?,
        Err(_) => dtype.str()?,
    };
    DType::from_name(&name.to_string_lossy())
}
