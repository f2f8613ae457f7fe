//! The config file as it is written, with `${NAME}` filled in and each value's place kept.

use super::Mistake;
pub(super) use super::forms::{Addresses, Number, OneOrMore, Several, Shorthand, When};
use serde::Deserialize;
use std::{collections::BTreeMap, io::Read, path::Path};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

/// Enough for 100,000 addresses several times over.
const MAX_FILE_BYTES: u64 = 32 << 20;

pub(super) type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    pub listen: Option<Text>,
    pub token: Option<Text>,
    pub cors: Option<Spanned<OneOrMore>>,
    #[serde(default)]
    pub chains: BTreeMap<Text, Chain>,
    #[serde(default)]
    pub pipelines: BTreeMap<Text, Pipeline>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Chain {
    pub kind: Text,
    pub rpc: Option<Spanned<Several<Endpoint>>>,
    pub start_height: Option<Spanned<When>>,
    pub portal: Option<Spanned<Shorthand<Keyed>>>,
    pub upstream: Option<Spanned<Several<Upstream>>>,
    pub secondlayer: Option<Spanned<Shorthand<Keyed>>>,
    pub observer: Option<Spanned<Shorthand<Observer>>>,
    pub index: Option<Spanned<Shorthand<Index>>>,
    pub finality_depth: Option<Spanned<Number>>,
    pub poll_interval_ms: Option<Spanned<Number>>,
    pub stall_after_s: Option<Spanned<Number>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Pipeline {
    pub chain: Text,
    pub sink: Option<Text>,
    pub schema: Option<Text>,
    pub start_height: Option<Spanned<When>>,
    pub end_height: Option<Spanned<Number>>,
    pub finalized_only: Option<Spanned<bool>>,
    #[serde(default)]
    pub tables: BTreeMap<Text, Table>,
    #[serde(default)]
    pub sums: BTreeMap<Text, Sum>,
    #[serde(default)]
    pub latest: BTreeMap<Text, Latest>,
    #[serde(default)]
    pub notify: Vec<Spanned<Hook>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Sum {
    pub keys: Spanned<OneOrMore>,
    pub terms: Spanned<Vec<Spanned<Term>>>,
    #[serde(default)]
    pub indexes: Vec<Spanned<OneOrMore>>,
    #[serde(default)]
    pub public: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Term {
    pub table: Text,
    pub by: Option<Spanned<OneOrMore>>,
    pub add: Option<Spanned<toml::Value>>,
    pub subtract: Option<Spanned<toml::Value>>,
    #[serde(default)]
    pub r#where: BTreeMap<Text, toml::Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Latest {
    pub table: Text,
    pub keys: Spanned<OneOrMore>,
    #[serde(default)]
    pub indexes: Vec<Spanned<OneOrMore>>,
    #[serde(default)]
    pub public: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Hook {
    pub table: Text,
    pub url: Text,
    pub secret: Text,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Upstream {
    pub url: String,
    pub token: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct Table {
    pub address: Option<Spanned<Addresses>>,
    pub event: Option<Text>,
    pub contract: Option<Spanned<OneOrMore>>,
    pub function: Option<Text>,
    pub include_failed: Option<Spanned<bool>>,
    pub abi: Option<Text>,
    pub r#where: BTreeMap<Text, toml::Value>,
    pub columns: BTreeMap<Text, Column>,
    pub rename: BTreeMap<Text, String>,
    pub start_height: Option<Spanned<When>>,
    pub indexes: Vec<Spanned<OneOrMore>>,
    pub public: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Column {
    pub path: String,
    pub r#type: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Keyed {
    pub url: String,
    pub key: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Endpoint {
    pub url: String,
    pub max_rps: Option<Spanned<Number>>,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Observer {
    pub listen: Text,
    pub allow: Option<Spanned<OneOrMore>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Index {
    pub path: Text,
    pub addresses: Option<Spanned<OneOrMore>>,
    pub segment_kib: Option<Spanned<Number>>,
    pub archive: Option<Text>,
    pub cache_mib: Option<Spanned<Number>>,
}

/// The text of a file that a person wrote.
pub fn read(path: &Path) -> std::io::Result<String> {
    let mut text = String::new();
    if std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)? as u64 > MAX_FILE_BYTES
    {
        return Err(std::io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

impl File {
    /// Parses `text`. Variables come from the environment, or else from `.env` in `directory`.
    pub fn parse(text: &str, directory: &Path) -> Result<Self, Mistake> {
        let mut table = DeTable::parse(text)?;
        let dotenv = directory.join(".env");
        table.get_mut().iter_mut().try_for_each(|(_, value)| fill_variables(value, &dotenv))?;
        Ok(Self::deserialize(toml::de::Deserializer::from(table))?)
    }
}

fn fill_variables(value: &mut Spanned<DeValue<'_>>, dotenv: &Path) -> Result<(), Mistake> {
    let span = value.span();
    match value.get_mut() {
        DeValue::Table(table) => table.iter_mut().try_for_each(|(_, value)| fill_variables(value, dotenv)),
        DeValue::Array(items) => items.iter_mut().try_for_each(|value| fill_variables(value, dotenv)),
        DeValue::String(text) if text.contains("${") => {
            *text = expand(text, dotenv).map_err(|message| Mistake::at(span, message))?.into();
            Ok(())
        }
        _ => Ok(()),
    }
}

fn expand(text: &str, dotenv: &Path) -> Result<String, String> {
    let mut parts = text.split("${");
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = part.split_once('}').ok_or("a `${` has no closing `}`")?;
        expanded.extend([&variable(name.trim(), dotenv)?, rest]);
    }
    Ok(expanded)
}

/// A variable of the environment, or else of the file `dotenv`.
pub fn variable(name: &str, dotenv: &Path) -> Result<String, String> {
    let place = dotenv.display();
    let mut value = std::env::var(name).ok();
    if value.is_none() && dotenv.is_file() {
        let text = read(dotenv).map_err(|error| format!("cannot read {place}: {error}"))?;
        for entry in dotenvy::from_read_iter(text.as_bytes()) {
            // The parser's own message would quote the line, secret and all.
            let (key, found) = entry.map_err(|_| {
                format!("a line of {place} is not NAME=value. Put a value with spaces in quotes")
            })?;
            value = (key == name).then_some(found).or(value);
        }
    }
    value.ok_or_else(|| format!("the variable {name} is not set. Export it, or add {name}=… to {place}"))
}
