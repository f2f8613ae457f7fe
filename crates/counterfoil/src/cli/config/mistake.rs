//! Mistakes in a config, shown with their line.

use std::{fmt, ops::Range, path::Path};

/// Keys whose values may be secret, whatever they look like.
const SECRET_KEYS: [&str; 12] = [
    "rpc",
    "url",
    "sink",
    "token",
    "secret",
    "key",
    "pass",
    "auth",
    "header",
    "upstream",
    "portal",
    "secondlayer",
];

/// What is wrong and how to mend it, and where in the file if it is in one.
#[derive(Debug, thiserror::Error)]
pub struct Mistake {
    message: String,
    span: Option<Range<usize>>,
    excerpt: Option<String>,
}

impl Mistake {
    pub fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), span: None, excerpt: None }
    }

    /// A mistake in the value at these bytes of the file.
    pub(super) fn at(span: Range<usize>, message: impl ToString) -> Self {
        Self { span: Some(span), ..Self::new(message) }
    }

    /// Adds the line that the mistake is on, out of the file's `text`.
    pub(super) fn locate(mut self, path: &Path, text: &str) -> Self {
        let Some(span) = &self.span else { return self };
        let start = text.floor_char_boundary(span.start);
        let line_start = text[..start].rfind('\n').map_or(0, |end| end + 1);
        let line = text[line_start..].lines().next().unwrap_or_default();
        let (number, column) =
            (text[..start].matches('\n').count() + 1, text[line_start..start].chars().count());
        let shown = conceal(line);
        // A parser's message may quote the value too.
        for hidden in line.split(['"', '\'']).filter(|part| part.len() > 3 && !shown.contains(part)) {
            self.message = self.message.replace(hidden, "…");
        }
        let width =
            line.get(start - line_start..).unwrap_or_default().chars().count().min(span.len()).clamp(1, 100);
        let marks = if shown == line && column < 100 {
            format!("{}{}", " ".repeat(column), "^".repeat(width))
        } else {
            String::new()
        };
        let (shown, gutter) =
            (shown.chars().take(200).collect::<String>(), " ".repeat(number.to_string().len()));
        let place = format!("{gutter}--> {}:{number}:{}", path.display(), column + 1);
        self.excerpt = Some(format!("{place} (line {number})\n{number} | {shown}\n{gutter} | {marks}"));
        self
    }
}

/// `line` with any value that could hold a password or a key left out.
fn conceal(line: &str) -> String {
    let (key, value) = line.split_once('=').filter(|(key, _)| !key.contains(':')).unwrap_or(("", line));
    let is_variable = value
        .trim()
        .strip_prefix("\"${")
        .is_some_and(|rest| rest.find('}').is_some_and(|end| &rest[end..] == "}\""));
    let looks_secret = |text: &str| SECRET_KEYS.iter().any(|secret| text.to_lowercase().contains(secret));
    let is_file = ["\"sqlite:", "\"parquet:"].iter().any(|scheme| value.trim().starts_with(scheme));
    match key {
        _ if is_variable
            || is_file
            || !(looks_secret(key) || value.contains("://") || value.contains('@')) =>
        {
            line.to_owned()
        }
        "" => "…".into(),
        _ => format!("{key}= …"),
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.excerpt
            .iter()
            .try_for_each(|excerpt| write!(f, "\n{}", excerpt.trim_end_matches([' ', '|', '\n'])))
    }
}

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        let mut message =
            error.message().replace("unknown field", "unknown key").replace("missing field", "missing key");
        if message.starts_with("unknown key") {
            let mut quoted = message.split('`').skip(1).step_by(2);
            let unknown = quoted.next().unwrap_or_default().to_lowercase();
            let likeness = |known: &&str| (strsim::jaro_winkler(known, &unknown) * 100.0) as u32;
            if ["listen", "token", "cors"].contains(&unknown.as_str()) && !message.contains("`chains`") {
                message += ". If it is the server's, it belongs above the first [section]";
            } else if let Some(meant) = quoted.max_by_key(likeness).filter(|known| likeness(known) >= 80) {
                message = format!("{message}. Did you mean `{meant}`?");
            }
        }
        Self { message, span: error.span(), excerpt: None }
    }
}
