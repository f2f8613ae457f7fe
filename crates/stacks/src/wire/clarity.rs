//! Clarity values.

use super::{Bytes, Malformed};
use counterfoil_core::{json::Json, table::escape};

/// How deeply values may nest. The chain allows 32.
pub const MAX_NESTING: usize = 64;
/// The longest value that is read. The chain allows 1 MiB.
pub const MAX_BYTES: usize = 4 << 20;

/// A Clarity value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// `int`
    Int(i128),
    /// `uint`
    Uint(u128),
    /// `buff`
    Buffer(Vec<u8>),
    /// `bool`
    Bool(bool),
    /// An address, or a contract as `ADDRESS.name`.
    Principal(String),
    /// `(ok …)`
    Ok(Box<Value>),
    /// `(err …)`
    Err(Box<Value>),
    /// `none`
    None,
    /// `(some …)`
    Some(Box<Value>),
    /// `list`
    List(Vec<Value>),
    /// A tuple's fields, in their order on the wire.
    Tuple(Vec<(String, Value)>),
    /// `string-ascii`, as its bytes.
    Ascii(Vec<u8>),
    /// `string-utf8`, as its bytes.
    Utf8(Vec<u8>),
}

/// What becomes of a string's NUL and bad UTF-8 in JSON.
#[derive(Clone, Copy)]
pub enum Strings {
    /// They stay as JSON has them, for a reader of the API.
    Plain,
    /// They are [escaped](escape), so that every database takes the JSON.
    Storable,
}

impl Value {
    /// Reads one whole value.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut bytes = Bytes(within_limit(bytes)?);
        let value = Self::read(&mut bytes, 0)?;
        bytes.finish().map(|()| value)
    }

    /// Reads values that follow one another, such as a call's arguments, each with its own bytes.
    pub fn decode_each(bytes: &[u8]) -> Result<Vec<(Self, &[u8])>, Malformed> {
        let (mut rest, mut values) = (Bytes(within_limit(bytes)?), Vec::new());
        while let before @ [_, ..] = rest.0 {
            values.push((Self::read(&mut rest, 0)?, &before[..before.len() - rest.0.len()]));
        }
        Ok(values)
    }

    pub(super) fn read(bytes: &mut Bytes<'_>, depth: usize) -> Result<Self, Malformed> {
        if depth > MAX_NESTING {
            return Err(Malformed("a value nests more than 64 deep"));
        }
        let inner = |bytes: &mut Bytes<'_>| Self::read(bytes, depth + 1);
        Ok(match bytes.byte()? {
            0 => Self::Int(i128::from_be_bytes(bytes.array()?)),
            1 => Self::Uint(u128::from_be_bytes(bytes.array()?)),
            2 => Self::Buffer(bytes.counted()?.to_vec()),
            3 => Self::Bool(true),
            4 => Self::Bool(false),
            5 => Self::Principal(bytes.address()?),
            6 => Self::Principal(bytes.contract_id()?),
            7 => Self::Ok(inner(bytes)?.into()),
            8 => Self::Err(inner(bytes)?.into()),
            9 => Self::None,
            10 => Self::Some(inner(bytes)?.into()),
            // Collecting results reserves nothing, so a false count costs nothing.
            11 => Self::List((0..bytes.count()?).map(|_| inner(bytes)).collect::<Result<_, _>>()?),
            12 => Self::Tuple(
                (0..bytes.count()?)
                    .map(|_| Ok((bytes.name()?.to_owned(), inner(bytes)?)))
                    .collect::<Result<_, _>>()?,
            ),
            13 => Self::Ascii(bytes.counted()?.to_vec()),
            14 => Self::Utf8(bytes.counted()?.to_vec()),
            _ => return Err(Malformed("a value has an unknown type")),
        })
    }

    /// The value inside any `some`, `ok` and `err` around it.
    pub fn unwrapped(&self) -> &Self {
        match self {
            Self::Some(inner) | Self::Ok(inner) | Self::Err(inner) => inner.unwrapped(),
            _ => self,
        }
    }

    /// A tuple's field by its name, or a list's item by its place, looking through `some`, `ok` and `err`.
    pub fn get(&self, step: &str) -> Option<&Self> {
        match self.unwrapped() {
            Self::Tuple(fields) => fields.iter().find(|(name, _)| name == step).map(|(_, value)| value),
            Self::List(items) => items.get(step.parse::<usize>().ok()?),
            _ => None,
        }
    }

    /// Writes it as the index API does: integers as strings, and `some`, `ok` and `err` as what they hold.
    pub fn write_json<'j>(&self, json: &'j mut Json, strings: Strings) -> &'j mut Json {
        match self {
            Self::Int(number) => json.quoted_number(*number),
            Self::Uint(number) => json.quoted_number(*number),
            Self::Buffer(bytes) => json.hex(bytes),
            Self::Bool(value) => json.value(value),
            Self::Principal(id) => json.value(id),
            Self::Ok(inner) | Self::Err(inner) | Self::Some(inner) => inner.write_json(json, strings),
            Self::None => json.raw("null"),
            Self::List(items) => items
                .iter()
                .fold(json.raw("["), |json, item| item.write_json(json, strings).raw(","))
                .close(b']'),
            Self::Tuple(fields) => fields
                .iter()
                .fold(json.raw("{"), |json, (name, value)| {
                    value.write_json(json.value(name).raw(":"), strings).raw(",")
                })
                .close(b'}'),
            Self::Ascii(text) | Self::Utf8(text) => match strings {
                Strings::Plain => json.value(&String::from_utf8_lossy(text)),
                Strings::Storable => json.value(&escape(text)),
            },
        }
    }
}

/// Writes the value in `bytes`: as its hex if it does not decode, and as null if there are none.
pub fn write_encoded<'j>(json: &'j mut Json, bytes: &[u8], strings: Strings) -> &'j mut Json {
    match Value::decode(bytes) {
        Ok(value) => value.write_json(json, strings),
        Err(_) if bytes.is_empty() => json.raw("null"),
        Err(_) => json.hex(bytes),
    }
}

pub(super) fn within_limit(bytes: &[u8]) -> Result<&[u8], Malformed> {
    if bytes.len() <= MAX_BYTES { Ok(bytes) } else { Err(Malformed("it is longer than 4 MiB")) }
}
