//! Integers of up to 256 bits.

use ruint::aliases::U256;
use std::fmt;

/// An integer of up to 256 bits, in two's complement if it is signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wide {
    /// The bits.
    pub bits: U256,
    /// Whether the top bit is a sign.
    pub signed: bool,
}

impl Wide {
    /// The number that `text` spells in decimal.
    pub fn parse(text: &str, signed: bool) -> Option<Self> {
        let magnitude = U256::from_str_radix(text.strip_prefix('-').unwrap_or(text), 10).ok()?;
        Some(Self { bits: if text.starts_with('-') { magnitude.wrapping_neg() } else { magnitude }, signed })
    }

    /// Whether it is below zero.
    pub fn is_negative(&self) -> bool {
        self.signed && self.bits.bit(255)
    }

    /// Its distance from zero.
    pub fn magnitude(&self) -> U256 {
        if self.is_negative() { self.bits.wrapping_neg() } else { self.bits }
    }

    /// Appends it in decimal.
    pub fn write_decimal(&self, out: &mut String) {
        if self.is_negative() {
            out.push('-');
        }
        // Nearly every real amount fits 128 bits, where this is several times as fast.
        match u128::try_from(self.magnitude()) {
            Ok(small) => out.push_str(itoa::Buffer::new().format(small)),
            Err(_) => out.push_str(&self.magnitude().to_string()),
        }
    }
}

impl fmt::Display for Wide {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        self.write_decimal(&mut text);
        f.write_str(&text)
    }
}
