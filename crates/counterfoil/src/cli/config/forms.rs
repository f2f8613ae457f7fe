//! Values that a config may spell in more than one form.

use super::file::Text;
use counterfoil::{Start, table::parse_time};
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor},
};
use std::fmt;
use toml::{Spanned, Value};

/// One URL or table, or a list of them.
pub(super) struct Several<T>(pub Vec<Shorthand<T>>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Several<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Expected<T>(std::marker::PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Expected<T> {
            type Value = Vec<Shorthand<T>>;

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
        deserializer.deserialize_any(Expected(std::marker::PhantomData)).map(Self)
    }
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
#[derive(Clone)]
pub(super) enum OneOrMore {
    One(String),
    More(Vec<Text>),
}

impl OneOrMore {
    pub fn each(given: &Spanned<Self>) -> Vec<Text> {
        let span = given.span();
        match given.get_ref().clone() {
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

/// A table's contracts: named, or those that a factory's table names.
pub(super) enum Addresses {
    Listed(OneOrMore),
    Children { table: Text, column: Text },
}

impl<'de> Deserialize<'de> for Addresses {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Factory {
            table: Text,
            column: Text,
        }
        struct Expected;
        impl<'de> Visitor<'de> for Expected {
            type Value = Addresses;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an address in quotes, a list of them, or { table, column }")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Addresses, E> {
                Ok(Addresses::Listed(OneOrMore::One(text.to_owned())))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Addresses, A::Error> {
                OneOrMore::deserialize(de::value::SeqAccessDeserializer::new(items)).map(Addresses::Listed)
            }

            fn visit_map<A: de::MapAccess<'de>>(self, keys: A) -> Result<Addresses, A::Error> {
                let Factory { table, column } =
                    Factory::deserialize(de::value::MapAccessDeserializer::new(keys))?;
                Ok(Addresses::Children { table, column })
            }
        }
        deserializer.deserialize_any(Expected)
    }
}

/// A height, `latest`, or a date with or without quotes.
pub(super) struct When(pub Start);

pub fn parse_start(text: &str) -> Result<Start, String> {
    if text.trim().eq_ignore_ascii_case("latest") {
        return Ok(Start::Latest);
    }
    if !text.trim().trim_start_matches('-').contains(['-', '/', '.', ' ', ':']) {
        return parse_height(text).map(Start::Height).map_err(|error| error + ", a date, or \"latest\"");
    }
    match parse_time(text)? as u64 {
        seconds if seconds > std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() => {
            Err(format!("`{text}` is in the future. To begin now, write \"latest\""))
        }
        seconds => Ok(Start::Time(seconds)),
    }
}

impl<'de> Deserialize<'de> for When {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match Value::deserialize(deserializer)? {
            Value::String(text) => text,
            Value::Datetime(time) => time.to_string(),
            Value::Integer(height) => height.to_string(),
            _ => return Err(de::Error::custom("a start is a whole number, a date, or \"latest\"")),
        };
        parse_start(&text).map(Self).map_err(de::Error::custom)
    }
}
