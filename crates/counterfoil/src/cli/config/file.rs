//! The config file as it is written, with `${NAME}` filled in and each value's place kept.

use super::Mistake;
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor},
};
use std::{collections::BTreeMap, fmt, io::Read, path::Path};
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
    #[serde(default)]
    pub chains: BTreeMap<Text, Chain>,
    #[serde(default)]
    pub pipelines: BTreeMap<Text, Pipeline>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Chain {
    pub kind: Text,
    pub rpc: Option<Spanned<Endpoints>>,
    pub start_height: Option<Spanned<Number>>,
    pub portal: Option<Spanned<Shorthand<Keyed>>>,
    pub upstream: Option<Text>,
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
    pub start_height: Option<Spanned<Number>>,
    pub end_height: Option<Spanned<Number>>,
    pub finalized_only: Option<Spanned<bool>>,
    #[serde(default)]
    pub tables: BTreeMap<Text, Table>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct Table {
    pub address: Option<Spanned<OneOrMore>>,
    pub event: Option<Text>,
    pub contract: Option<Spanned<OneOrMore>>,
    pub function: Option<Text>,
    pub include_failed: Option<Spanned<bool>>,
    pub abi: Option<Text>,
    pub r#where: BTreeMap<Text, toml::Value>,
    pub columns: BTreeMap<Text, Column>,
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

/// One endpoint, or a list of them.
pub(super) struct Endpoints(pub Vec<Shorthand<Endpoint>>);

impl<'de> Deserialize<'de> for Endpoints {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Expected;
        impl<'de> Visitor<'de> for Expected {
            type Value = Vec<Shorthand<Endpoint>>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a URL in quotes, a table with `url`, or a list of those")
            }

            fn visit_str<E: de::Error>(self, url: &str) -> Result<Self::Value, E> {
                Ok(vec![Shorthand::Text(url.to_owned())])
            }

            fn visit_map<A: de::MapAccess<'de>>(self, keys: A) -> Result<Self::Value, A::Error> {
                Ok(vec![Shorthand::deserialize(de::value::MapAccessDeserializer::new(keys))?])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(items))
            }
        }
        deserializer.deserialize_any(Expected).map(Self)
    }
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
}

/// A table, or a string that stands for its main key alone.
pub(super) enum Shorthand<T> {
    Text(String),
    Full(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Shorthand<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Expected<T>(std::marker::PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Expected<T> {
            type Value = Shorthand<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string in quotes, or a table")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Shorthand<T>, E> {
                Ok(Shorthand::Text(text.to_owned()))
            }

            fn visit_map<A: de::MapAccess<'de>>(self, keys: A) -> Result<Shorthand<T>, A::Error> {
                T::deserialize(de::value::MapAccessDeserializer::new(keys)).map(Shorthand::Full)
            }
        }
        deserializer.deserialize_any(Expected(std::marker::PhantomData))
    }
}

/// A whole number, which may be in a string so that it can come from a variable.
#[derive(Clone, Copy)]
pub(super) struct Number(pub u64);

/// Reads a height as people write or paste it: `6082465`, `6_082_465`, `6,082,465` or `0x5ccfa1`.
pub fn parse_height(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let in_threes = text.split(',').skip(1).all(|group| group.len() == 3);
    let digits = text.replace(['_', ','], "");
    let number = digits
        .strip_prefix("0x")
        .map_or_else(|| digits.parse().ok(), |hex| u64::from_str_radix(hex, 16).ok());
    number
        .filter(|&number| in_threes && number < 1 << 62)
        .ok_or_else(|| format!("`{text}` is not a whole number of 0 or more"))
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Expected;
        impl Visitor<'_> for Expected {
            type Value = Number;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a whole number")
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Number, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Number, E> {
                parse_height(text).map(Number).map_err(E::custom)
            }
        }
        deserializer.deserialize_any(Expected)
    }
}

/// A string, or a list of strings each with its own place.
pub(super) enum OneOrMore {
    One(String),
    More(Vec<Text>),
}

impl OneOrMore {
    pub fn each(given: Spanned<Self>) -> Vec<Text> {
        let span = given.span();
        match given.into_inner() {
            Self::One(text) => vec![Spanned::new(span, text)],
            Self::More(texts) => texts,
        }
    }
}

impl<'de> Deserialize<'de> for OneOrMore {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Expected;
        impl<'de> Visitor<'de> for Expected {
            type Value = OneOrMore;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string in quotes, or a list of them")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<OneOrMore, E> {
                Ok(OneOrMore::One(text.to_owned()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<OneOrMore, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(OneOrMore::More)
            }
        }
        deserializer.deserialize_any(Expected)
    }
}

/// The text of a file that a person wrote.
pub(super) fn read(path: &Path) -> std::io::Result<String> {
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

fn variable(name: &str, dotenv: &Path) -> Result<String, String> {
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
