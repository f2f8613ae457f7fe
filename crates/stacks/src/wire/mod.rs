//! The chain's own binary formats. Nothing here panics on any bytes, or allocates by a length that it has
//! not seen the bytes for.

pub mod c32;
pub mod clarity;
pub mod transaction;

/// Why some bytes are not what they should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

impl std::fmt::Display for Malformed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Malformed {}

/// What is left to read. Numbers are big-endian.
struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    fn slice(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..length).ok_or(Malformed("it ends too soon"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        counterfoil_core::records::take(&mut self.0).ok_or(Malformed("it ends too soon"))
    }

    fn byte(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    fn count(&mut self) -> Result<usize, Malformed> {
        Ok(u32::from_be_bytes(self.array()?) as usize)
    }

    fn number(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    /// Bytes after their count.
    fn counted(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.count()?;
        self.slice(length)
    }

    /// Printable ASCII after a one-byte length.
    fn name(&mut self) -> Result<&'a str, Malformed> {
        let length = self.byte()?.into();
        let name = std::str::from_utf8(self.slice(length)?)
            .ok()
            .filter(|name| name.bytes().all(|byte| byte.is_ascii_graphic()));
        name.ok_or(Malformed("a name is not printable ASCII"))
    }

    fn address(&mut self) -> Result<String, Malformed> {
        c32::address(self.byte()?, &self.array()?).ok_or(Malformed("an address has a version above 31"))
    }

    fn contract_id(&mut self) -> Result<String, Malformed> {
        let mut id = self.address()?;
        id.extend([".", self.name()?]);
        Ok(id)
    }

    fn finish(self) -> Result<(), Malformed> {
        if self.0.is_empty() { Ok(()) } else { Err(Malformed("it has bytes after its end")) }
    }
}
