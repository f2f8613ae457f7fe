//! Hex and numbers in a server's JSON, read with no allocation.

use alloy_primitives::hex;
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor},
};
use std::fmt;

/// The digits of a `0x` string, not yet checked.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Digits<'a>(pub &'a [u8]);

impl<'de: 'a, 'a> Deserialize<'de> for Digits<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // As bytes, because hex needs no check for UTF-8.
        let text = <&[u8]>::deserialize(deserializer)?;
        text.strip_prefix(b"0x").map(Self).ok_or_else(|| de::Error::custom("a string lacks its 0x"))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Fixed<const N: usize>(pub [u8; N]);

impl<'de, const N: usize> Deserialize<'de> for Fixed<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        hex::decode_to_array(Digits::deserialize(deserializer)?.0).map(Self).map_err(de::Error::custom)
    }
}

/// A number below 2^63: hex in a string or, from some nodes, a plain JSON number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Quantity(pub u64);

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Expected;
        impl Visitor<'_> for Expected {
            type Value = Quantity;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a hex number below 2^63")
            }

            fn visit_u64<E: de::Error>(self, value: u64) -> Result<Quantity, E> {
                i64::try_from(value).map(|_| Quantity(value)).map_err(E::custom)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
                match text.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok()) {
                    Some(value) => self.visit_u64(value),
                    None => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
                }
            }
        }
        deserializer.deserialize_any(Expected)
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Topics {
    pub words: [[u8; 32]; 4],
    pub count: usize,
}

impl<'de> Deserialize<'de> for Topics {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Topics {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("at most four topics")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Fixed(word)) = items.next_element()? {
            *self.words.get_mut(self.count).ok_or_else(|| de::Error::custom("a log has five topics"))? = word;
            self.count += 1;
        }
        Ok(self)
    }
}
