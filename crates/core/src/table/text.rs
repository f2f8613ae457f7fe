//! Storing any bytes as text, reversibly.

use std::{borrow::Cow, fmt::Write};

/// `bytes` as text that every sink can hold. A NUL, a byte that is not UTF-8, and a backslash that
/// would read as an escape each become `\xNN`. All other text is unchanged.
pub fn escape(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = std::str::from_utf8(bytes)
        && !text.contains(['\0', '\\'])
    {
        return Cow::Borrowed(text);
    }
    let mut out = String::with_capacity(bytes.len() + 8);
    let push_escaped =
        |out: &mut String, byte: u8| write!(out, "\\x{byte:02x}").expect("writing to a String");
    for chunk in bytes.utf8_chunks() {
        for (at, character) in chunk.valid().char_indices() {
            if character == '\0' || leading_escape(&chunk.valid().as_bytes()[at..]).is_some() {
                push_escaped(&mut out, character as u8);
            } else {
                out.push(character);
            }
        }
        chunk.invalid().iter().for_each(|&byte| push_escaped(&mut out, byte));
    }
    Cow::Owned(out)
}

/// The bytes that [`escape`] was given.
pub fn unescape(text: &str) -> Vec<u8> {
    let (mut rest, mut out) = (text.as_bytes(), Vec::new());
    while let Some(&first) = rest.first() {
        let (byte, width) = leading_escape(rest).map_or((first, 1), |byte| (byte, 4));
        out.push(byte);
        rest = &rest[width..];
    }
    out
}

fn leading_escape(text: &[u8]) -> Option<u8> {
    let [b'\\', b'x', high, low, ..] = *text else { return None };
    Some(((high as char).to_digit(16)? * 16 + (low as char).to_digit(16)?) as u8)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn only_what_cannot_be_stored_is_changed() {
        assert_eq!(escape("héllo C:\\dir\\xyz".as_bytes()), "héllo C:\\dir\\xyz");
        assert_eq!(escape(b"a\0b"), r"a\x00b");
        assert_eq!(escape(b"\xff\xfe"), r"\xff\xfe");
        assert_eq!(escape(br"\x00"), r"\x5cx00");
    }

    proptest! {
        #[test]
        fn any_bytes_come_back(bytes in prop::collection::vec(prop::sample::select(&b"\\x05cA\0\xff\xc3\xa9"[..]), 0..12)) {
            let text = escape(&bytes);
            prop_assert!(!text.contains('\0'));
            prop_assert_eq!(unescape(&text), bytes);
        }
    }
}
