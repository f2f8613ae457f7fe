//! ABI values as cells.
//!
//! This walks alloy's bounds-checked [`Decoder`] rather than building its `DynSolValue`, which replaces
//! bad UTF-8, drops stray high bits in silence, and allocates for every value.

use alloy_dyn_abi::DynSolType;
use alloy_json_abi::Param;
use alloy_primitives::{U256, hex};
use alloy_sol_types::abi::Decoder;
use counterfoil_core::table::{Cell, ColumnType, Wide, escape};
use std::borrow::Cow;

/// How many times its own size a log's data may grow as JSON. Offsets that all point at the same bytes
/// could otherwise turn kilobytes into gigabytes.
const MAX_JSON_GROWTH: usize = 16;
/// No sink has trouble with a value of this size.
const MAX_VALUE_BYTES: usize = 64 << 20;

/// The column for a field. An indexed field that is not one word is there only as its hash.
pub(super) fn column_type(ty: &DynSolType, indexed: bool) -> ColumnType {
    match ty {
        DynSolType::Bool => ColumnType::Bool,
        DynSolType::Int(bits) => ColumnType::Int(*bits as u16),
        DynSolType::Uint(bits) => ColumnType::Uint(*bits as u16),
        DynSolType::Array(_) | DynSolType::FixedArray(..) | DynSolType::Tuple(_) if !indexed => {
            ColumnType::Json
        }
        _ => ColumnType::Text,
    }
}

/// Whether a value of `ty` is a single word, and so stands in a topic as itself.
pub(super) fn is_word(ty: &DynSolType) -> bool {
    use DynSolType::{Address, Bool, FixedBytes, Function, Int, Uint};
    matches!(ty, Address | Bool | FixedBytes(_) | Function | Int(_) | Uint(_))
}

/// The value in a topic, or in one word of the data. Fails if bits are set that the type cannot hold.
#[inline]
pub(super) fn word_cell<'a>(ty: &DynSolType, word: &'a [u8; 32]) -> Result<Cell<'a>, String> {
    let filled = |padding: &[u8], with: u8| padding.iter().all(|&byte| byte == with);
    let integer = || match column_type(ty, false).is_wide() {
        true => Cell::Wide(*word),
        false => Cell::Int(i64::from_be_bytes(*word.last_chunk().expect("32 bytes"))),
    };
    let (cell, fits) = match *ty {
        DynSolType::Address => (Cell::Hex(&word[12..]), filled(&word[..12], 0)),
        DynSolType::Bool => (Cell::Bool(word[31] == 1), filled(&word[..31], 0) && word[31] <= 1),
        DynSolType::Uint(bits) => (integer(), filled(&word[..32 - bits / 8], 0)),
        DynSolType::Int(bits) => {
            let (padding, value) = word.split_at(32 - bits / 8);
            (integer(), filled(padding, if value[0] < 0x80 { 0 } else { 0xff }))
        }
        DynSolType::FixedBytes(size) => (Cell::Hex(&word[..size]), filled(&word[size..], 0)),
        DynSolType::Function => (Cell::Hex(&word[..24]), filled(&word[24..], 0)),
        _ => (Cell::Hex(word), true),
    };
    if fits { Ok(cell) } else { Err(format!("{} is not a valid {ty}", hex::encode_prefixed(word))) }
}

/// The next field of a log's data, which is `data_bytes` long in all.
#[inline]
pub(super) fn data_cell<'a>(
    ty: &DynSolType,
    components: &[Param],
    decoder: &mut Decoder<'a, '_>,
    data_bytes: usize,
) -> Result<Cell<'a>, String> {
    match ty {
        _ if is_word(ty) => word_cell(ty, &decoder.take_word().map_err(malformed)?.0),
        DynSolType::Bytes | DynSolType::String => {
            let mut body = decoder.take_indirection().map_err(malformed)?;
            let length = body.take_offset().map_err(malformed)?;
            let bytes = body.take_slice(length).map_err(malformed)?;
            if length > MAX_VALUE_BYTES / 4 {
                return Err(format!("it is longer than {} MiB", (MAX_VALUE_BYTES / 4) >> 20));
            }
            Ok(if *ty == DynSolType::Bytes { Cell::Hex(bytes) } else { Cell::Text(escape(bytes)) })
        }
        _ => {
            let most_bytes = (data_bytes * MAX_JSON_GROWTH + 4096).min(MAX_VALUE_BYTES);
            let mut json = Json { text: String::new(), most_bytes };
            json.value(ty, components, decoder)?;
            Ok(Cell::Text(Cow::Owned(json.text)))
        }
    }
}

fn malformed(_: alloy_sol_types::Error) -> String {
    "the data ends too soon, or an offset points outside it".into()
}

/// Writes tuples and arrays: a tuple is an object if its fields have distinct names, else an array.
struct Json {
    text: String,
    most_bytes: usize,
}

impl Json {
    fn value(
        &mut self,
        ty: &DynSolType,
        components: &[Param],
        decoder: &mut Decoder<'_, '_>,
    ) -> Result<(), String> {
        if self.text.len() > self.most_bytes {
            return Err(format!("it grows past {} bytes as JSON", self.most_bytes));
        }
        match ty {
            DynSolType::Array(_) | DynSolType::FixedArray(..) | DynSolType::Tuple(_) if ty.is_dynamic() => {
                let mut body = decoder.take_indirection().map_err(malformed)?;
                let DynSolType::Array(item) = ty else { return self.members(ty, components, &mut body) };
                let length = body.take_offset().map_err(malformed)?;
                // Offsets inside an array count from after its length.
                self.items(item, length, components, &mut body.raw_child().map_err(malformed)?)
            }
            DynSolType::FixedArray(..) | DynSolType::Tuple(_) => self.members(ty, components, decoder),
            _ => {
                self.scalar(data_cell(ty, components, decoder, 0)?, matches!(ty, DynSolType::Int(_)));
                Ok(())
            }
        }
    }

    /// The members of a tuple or of an array of fixed length.
    fn members(
        &mut self,
        ty: &DynSolType,
        components: &[Param],
        decoder: &mut Decoder<'_, '_>,
    ) -> Result<(), String> {
        if let DynSolType::FixedArray(item, length) = ty {
            return self.items(item, *length, components, decoder);
        }
        let is_unique = |(place, field): (usize, &Param)| {
            !field.name.is_empty() && components[..place].iter().all(|earlier| earlier.name != field.name)
        };
        let named = components.iter().enumerate().all(is_unique);
        self.text.push(if named { '{' } else { '[' });
        for (place, (ty, field)) in ty.as_tuple().unwrap_or_default().iter().zip(components).enumerate() {
            self.text.push_str(if place > 0 { "," } else { "" });
            if named {
                self.text.extend(["\"", &field.name, "\":"]);
            }
            self.value(ty, &field.components, decoder)?;
        }
        self.text.push(if named { '}' } else { ']' });
        Ok(())
    }

    fn items(
        &mut self,
        item: &DynSolType,
        length: usize,
        components: &[Param],
        decoder: &mut Decoder<'_, '_>,
    ) -> Result<(), String> {
        self.text.push('[');
        for place in 0..length {
            self.text.push_str(if place > 0 { "," } else { "" });
            self.value(item, components, decoder)?;
        }
        self.text.push(']');
        Ok(())
    }

    fn scalar(&mut self, cell: Cell<'_>, signed: bool) {
        let text = &mut self.text;
        match cell {
            Cell::Null => text.push_str("null"),
            Cell::Bool(value) => text.push_str(if value { "true" } else { "false" }),
            Cell::Int(value) => text.extend(["\"", itoa::Buffer::new().format(value), "\""]),
            Cell::Wide(word) => {
                text.push('"');
                Wide { bits: U256::from_be_bytes(word), signed }.write_decimal(text);
                text.push('"');
            }
            Cell::Hex(bytes) => text.extend(["\"0x", &hex::encode(bytes), "\""]),
            Cell::Text(value) => text.push_str(&serde_json::to_string(&value).expect("a string is JSON")),
        }
    }
}
