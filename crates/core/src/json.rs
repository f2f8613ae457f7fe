//! JSON written straight into a buffer, since rows are the bulk of what is served and stored.

use serde::Serialize;

/// JSON being written. Members are each followed by a comma, which [`close`](Self::close) takes back.
#[derive(Default)]
pub struct Json(pub Vec<u8>);

impl Json {
    /// Appends `text`, which must be JSON or part of it.
    #[inline]
    pub fn raw(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    /// Appends a number.
    #[inline]
    pub fn number(&mut self, number: u64) -> &mut Self {
        self.raw(itoa::Buffer::new().format(number))
    }

    /// Appends an integer as a string, so that no reader rounds it.
    #[inline]
    pub fn quoted_number(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.raw("\"").raw(itoa::Buffer::new().format(number)).raw("\"")
    }

    /// Appends bytes as a lowercase `0x` string.
    #[inline]
    pub fn hex(&mut self, bytes: &[u8]) -> &mut Self {
        let start = self.raw("\"0x").0.len();
        self.0.resize(start + bytes.len() * 2, 0);
        const_hex::encode_to_slice(bytes, &mut self.0[start..]).expect("two digits for each byte");
        self.raw("\"")
    }

    /// Appends a position as the string `HEIGHT:INDEX`.
    #[inline]
    pub fn cursor(&mut self, height: u64, index: u64) -> &mut Self {
        self.raw("\"").number(height).raw(":").number(index).raw("\"")
    }

    /// Appends any value.
    pub fn value(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self {
        serde_json::to_writer(&mut self.0, value).expect("the value has only string keys");
        self
    }

    /// Ends a list or an object.
    #[inline]
    pub fn close(&mut self, bracket: u8) -> &mut Self {
        self.0.pop_if(|last| *last == b',');
        self.0.push(bracket);
        self
    }

    /// The text.
    pub fn into_string(self) -> String {
        String::from_utf8(self.0).expect("only text was appended")
    }
}
