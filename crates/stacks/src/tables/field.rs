//! Paths into a call or an event, and the columns that they fill.

use crate::{Value, wire::clarity::Strings};
use counterfoil_core::{
    json::Json,
    table::{Cell, ColumnType, escape},
};
use std::{borrow::Cow, fmt};

/// Where a path begins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Root {
    /// A list of the call's arguments.
    Args,
    /// The call's result, or the event's value.
    Value,
    Sender,
    Recipient,
    Asset,
    Amount,
    Status,
}

/// A root, and then tuples' fields by name and lists' items by place.
#[derive(Clone, Debug)]
pub(super) struct Path {
    pub root: Root,
    pub steps: Vec<String>,
}

impl Path {
    /// The value at its end; `None` if there is none, or it is `none`.
    pub fn follow<'v>(&self, root: &'v Value) -> Option<&'v Value> {
        let value = self.steps.iter().try_fold(root, |value, step| value.get(step))?;
        Some(value.unwrapped()).filter(|value| **value != Value::None)
    }
}

/// Stored with receipts, so the wording is part of the stored format.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            ["args", "value", "sender", "recipient", "asset_identifier", "amount", "status"]
                [self.root as usize],
        )?;
        self.steps.iter().try_for_each(|step| write!(f, ".{step}"))
    }
}

/// What a column takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum FieldType {
    Uint,
    Int,
    Bool,
    Principal,
    String,
    Buffer,
    Json,
}

const NAMES: [(FieldType, &str); 7] = [
    (FieldType::Uint, "uint"),
    (FieldType::Int, "int"),
    (FieldType::Bool, "bool"),
    (FieldType::Principal, "principal"),
    (FieldType::String, "string"),
    (FieldType::Buffer, "buff"),
    (FieldType::Json, "json"),
];

impl FieldType {
    /// Reads a type's name, as a config or a contract's interface spells it.
    pub fn named(name: &str) -> Result<Self, String> {
        let name = name.trim().to_lowercase();
        let usual = match name.as_str() {
            "uint128" => "uint",
            "int128" => "int",
            "trait_reference" => "principal",
            "string-ascii" | "string-utf8" | "text" => "string",
            "buffer" => "buff",
            "tuple" | "list" | "response" => "json",
            other => other,
        };
        let known = NAMES.iter().find(|(_, known)| *known == usual).map(|(ty, _)| *ty);
        known.ok_or_else(|| {
            format!("`{name}` is not a column's type; there are {}", NAMES.map(|(_, name)| name).join(", "))
        })
    }

    /// That of an argument in a contract's interface, where a type is a name or an object with one key.
    pub fn of_interface(ty: &serde_json::Value) -> Self {
        match ty.as_object().and_then(|ty| ty.iter().next()) {
            Some((name, inner)) if name == "optional" => Self::of_interface(inner),
            Some((name, _)) => Self::named(name).unwrap_or(Self::Json),
            None => Self::named(ty.as_str().unwrap_or_default()).unwrap_or(Self::Json),
        }
    }

    pub fn name(self) -> &'static str {
        NAMES[self as usize].1
    }

    pub fn column_type(self) -> ColumnType {
        match self {
            Self::Uint => ColumnType::Uint(128),
            Self::Int => ColumnType::Int(128),
            Self::Bool => ColumnType::Bool,
            Self::Principal | Self::String | Self::Buffer => ColumnType::Text,
            Self::Json => ColumnType::Json,
        }
    }

    /// `value` as a cell; `None` if it is of another type.
    pub fn cell(self, value: Option<&Value>) -> Option<Cell<'_>> {
        let Some(value) = value else { return Some(Cell::Null) };
        Some(match (self, value) {
            (Self::Uint, Value::Uint(number)) => unsigned(*number),
            (Self::Int, Value::Int(number)) => wide(number.to_be_bytes(), if *number < 0 { 0xff } else { 0 }),
            (Self::Bool, Value::Bool(value)) => Cell::Bool(*value),
            (Self::Principal, Value::Principal(id)) => Cell::Text(escape(id.as_bytes())),
            (Self::String, Value::Ascii(text) | Value::Utf8(text)) => Cell::Text(escape(text)),
            (Self::Buffer, Value::Buffer(bytes)) => Cell::Hex(bytes),
            (Self::Json, _) => Cell::Text(to_json(value).into()),
            _ => return None,
        })
    }
}

pub(super) fn unsigned(number: u128) -> Cell<'static> {
    wide(number.to_be_bytes(), 0)
}

fn wide(number: [u8; 16], fill: u8) -> Cell<'static> {
    let mut word = [fill; 32];
    word[16..].copy_from_slice(&number);
    Cell::Wide(word)
}

fn to_json(value: &Value) -> String {
    let mut json = Json(Vec::with_capacity(128));
    value.write_json(&mut json, Strings::Storable);
    json.into_string()
}

/// Whether `value` is the one that a config spells as `wanted`. A number may have Clarity's `u` before it.
pub(super) fn is_spelled(value: &Value, wanted: &str) -> bool {
    let text: Cow<'_, str> = match value {
        Value::Uint(number) => return wanted.trim_start_matches('u').parse() == Ok(*number),
        Value::Int(number) => return wanted.parse() == Ok(*number),
        Value::Buffer(bytes) => return const_hex::decode(wanted).as_ref() == Ok(bytes),
        Value::Bool(value) => value.to_string().into(),
        Value::Principal(id) => id.into(),
        Value::Ascii(text) | Value::Utf8(text) => escape(text),
        _ => return false,
    };
    text == wanted
}
