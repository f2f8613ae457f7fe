//! Keeping a server's credentials out of messages, however it echoes them.

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use url::Url;

/// Any run of this many characters of a secret is hidden, since a server may quote only a part of one.
const RUN_BYTES: usize = 8;
/// Parts of a URL that are no keys, and that messages need.
const ROUTE_WORDS: [&str; 6] = ["chains", "datasets", "index", "rpc", "key", "token"];

#[derive(Clone, Default)]
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    /// Every part of `url` but its host, as written and as sent.
    pub fn of(url: &Url) -> Self {
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let password = url.password().unwrap_or_default();
        let query = url.query().unwrap_or_default().split('&');
        let values = query.map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value));
        let mut secrets = Self::default();
        for part in url.path().split('/').chain(values) {
            // One or two digits are a chain's id or a version, and would hide heights and counts.
            let is_small_number = part.len() < 3 && part.parse::<u8>().is_ok();
            if !is_small_number && !ROUTE_WORDS.contains(&part) {
                secrets.add(part);
                secrets.add(&decoded(part));
            }
        }
        for part in [url.username(), password] {
            secrets.add(part);
            secrets.add(&decoded(part));
        }
        basic_credential(url).inspect(|credential| secrets.add(credential));
        secrets
    }

    pub fn add(&mut self, secret: &str) {
        let secret = secret.trim_end_matches('=');
        let encoded = url::form_urlencoded::byte_serialize(secret.as_bytes()).collect::<String>();
        for form in [secret, &encoded].map(str::to_ascii_lowercase) {
            if !form.is_empty() && !self.0.contains(&form) {
                self.0.push(form);
            }
        }
    }

    /// Adds a header's value without its scheme, such as `Bearer`, and what a Basic credential encodes.
    pub fn add_header(&mut self, value: &str) {
        let credential = value.rsplit(' ').next().unwrap_or_default();
        self.add(credential);
        let pair = BASE64_STANDARD.decode(credential).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        pair.iter().flat_map(|pair| pair.splitn(2, ':')).for_each(|part| self.add(part));
    }

    /// `text` with `***` for each secret. A short one counts only as a whole word, or messages would be garbled.
    pub fn redact(&self, text: &str) -> String {
        let lowercase = text.to_ascii_lowercase().into_bytes();
        let is_in_word = |at: usize| lowercase.get(at).is_some_and(u8::is_ascii_alphanumeric);
        let mut is_hidden = vec![false; text.len()];
        for secret in &self.0 {
            let length = secret.len().min(RUN_BYTES);
            for (at, run) in lowercase.windows(length).enumerate() {
                let stands_alone = !is_in_word(at.wrapping_sub(1)) && !is_in_word(at + length);
                if (length > 4 || stands_alone) && secret.as_bytes().windows(length).any(|own| own == run) {
                    is_hidden[at..at + length].fill(true);
                }
            }
        }
        let mut redacted = String::new();
        for (at, character) in text.char_indices() {
            if !is_hidden[at] {
                redacted.push(character);
            } else if at == 0 || !is_hidden[at - 1] {
                redacted.push_str("***");
            }
        }
        redacted
    }
}

/// What HTTP's Basic scheme makes of the user and password in `url`, if it has either.
pub fn basic_credential(url: &Url) -> Option<String> {
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    (pair != ":").then(|| BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&pair))))
}

#[cfg(test)]
mod tests {
    use super::Secrets;

    #[test]
    fn every_echo_of_a_credential_is_hidden() {
        let url = "https://ann:p%40ss@host/1/v2/abc1234?key=k9&long=0123456789abcdefghij";
        let mut secrets = Secrets::of(&url.parse().unwrap());
        secrets.add_header("Basic Ym9iOmh1bnRlcg==");
        secrets.add_header("AbCdEfGh/IjKlMn+OpQr==");
        for (said, shown) in [
            ("AbCdEfGh%2FIjKlMn%2BOpQr%3D%3D", "***%3D%3D"),
            ("Basic YW5uOnBAc3M= is wrong", "Basic ***= is wrong"),
            ("ann:p@ss, p%40ss", "***:***, ***"),
            ("no key ABC1234, or_abc1234x", "no key ***, or_***x"),
            ("key=k9", "key=***"),
            ("key 0123456789ab…", "key ***…"),
            ("bob may not use hunter", "*** may not use ***"),
            ("cannot read block 1", "cannot read block 1"),
        ] {
            assert_eq!(secrets.redact(said), shown);
        }
    }
}
