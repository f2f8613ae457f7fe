//! c32check addresses: `S`, a version, and a 20-byte hash with its checksum in Crockford's base 32.

use sha2::{Digest, Sha256};

const DIGITS: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";

/// The address of `hash`; `None` if `version` is above 31.
pub fn address(version: u8, hash: &[u8; 20]) -> Option<String> {
    let checksum = Sha256::digest(Sha256::new().chain_update([version]).chain_update(hash).finalize());
    // One zero byte in front makes 200 bits, which is 40 digits.
    let mut payload = [0; 25];
    payload[1..21].copy_from_slice(hash);
    payload[21..].copy_from_slice(&checksum[..4]);
    let digits = payload.as_chunks::<5>().0.iter().flat_map(|five| {
        let bits = five.iter().fold(0u64, |bits, byte| bits << 8 | u64::from(*byte));
        (0..8).rev().map(move |place| DIGITS[(bits >> (5 * place)) as usize % 32])
    });
    // As in base 58, each leading zero byte is one zero digit, and the number itself has none.
    let zeros = payload[1..].iter().take_while(|byte| **byte == 0).map(|_| b'0');
    let mut text = String::with_capacity(82);
    text.extend(
        [b'S', *DIGITS.get(usize::from(version))?]
            .into_iter()
            .chain(zeros)
            .chain(digits.skip_while(|digit| *digit == b'0'))
            .map(char::from),
    );
    Some(text)
}

/// Reads an address, or a contract as `ADDRESS.name`, as people paste it, and gives its one true spelling.
pub fn parse_principal(text: &str) -> Result<String, String> {
    let text = text.trim().trim_start_matches('\'');
    let (given, name) = text.split_once('.').map_or((text, None), |(address, name)| (address, Some(name)));
    let given = given.to_ascii_uppercase();
    let values: Option<Vec<u8>> = given
        .bytes()
        .skip(1)
        .map(|digit| DIGITS.iter().position(|known| *known == digit).map(|value| value as u8))
        .collect();
    let Some([version, values @ ..]) =
        values.as_deref().filter(|values| given.starts_with('S') && (20..=41).contains(&values.len()))
    else {
        return Err(format!("`{text}` is not a Stacks address, such as SP000000000000000000002Q6VF78"));
    };
    let mut payload = [0u8; 24];
    for value in values {
        let mut carry = u16::from(*value);
        for byte in payload.iter_mut().rev() {
            carry += u16::from(*byte) << 5;
            (*byte, carry) = (carry as u8, carry >> 8);
        }
    }
    if address(*version, payload.first_chunk().expect("24 bytes")).as_ref() != Some(&given) {
        return Err(format!(
            "`{text}` has a wrong checksum, so a character is probably mistyped. Copy the address again"
        ));
    }
    match name {
        None => Ok(given),
        Some(name)
            if !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) =>
        {
            Ok(format!("{given}.{name}"))
        }
        Some(name) => Err(format!("`{name}` is not a contract's name")),
    }
}
