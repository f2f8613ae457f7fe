//! Event signatures as people write them.
//!
//! alloy's own parser drops the names inside tuples, which the JSON columns need.

use crate::Log;
use alloy_dyn_abi::{DynSolType, Specifier};
use alloy_json_abi::{Event, EventParam, Param};
use alloy_primitives::B256;
use std::{fmt, str::FromStr};

/// How deeply tuples and arrays may nest.
const MAX_NESTING: usize = 12;
const EXAMPLE: &str = "Transfer(address indexed from, address indexed to, uint256 value)";

/// An event's name and fields, checked.
#[derive(Clone, Debug)]
pub struct Signature {
    pub(super) event: Event,
    /// The type of each of the event's inputs.
    pub(super) types: Vec<DynSolType>,
    /// The numbers of topics of the events beside it that differ only in their `indexed` marks.
    pub(super) overloads: Vec<usize>,
    /// The first topics of the events beside it.
    neighbours: Vec<B256>,
}

impl Signature {
    /// The event's name.
    pub fn name(&self) -> &str {
        &self.event.name
    }

    /// What tells it from an overload: its types, and which fields are indexed.
    pub(super) fn shape(&self) -> (B256, Vec<bool>) {
        (self.event.selector(), self.event.inputs.iter().map(|input| input.indexed).collect())
    }

    /// The same event, knowing that its contract also logs `others`.
    pub(super) fn among<'a>(mut self, others: impl Iterator<Item = &'a Self>) -> Self {
        for other in others.map(|other| &other.event).filter(|other| !other.anonymous) {
            self.overloads.extend((other.selector() == self.event.selector()).then(|| other.num_topics()));
            self.neighbours.push(other.selector());
        }
        self
    }

    /// Whether `log` is no other known event's, and has as much data as this one logs.
    pub(super) fn may_have_logged(&self, log: &Log<'_>) -> bool {
        let data = || self.types.iter().zip(&self.event.inputs).filter(|(_, input)| !input.indexed);
        !log.topics.first().is_some_and(|topic| self.neighbours.contains(topic.into()))
            && (data().any(|(ty, _)| ty.is_dynamic())
                || data().map(|(ty, _)| ty.minimum_words().saturating_mul(32)).fold(0, usize::saturating_add)
                    == log.data.len())
    }
}

impl FromStr for Signature {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text)
            .map_err(|cause| format!("the event signature is wrong: {cause}. Write it like `{EXAMPLE}`"))
    }
}

/// The one spelling of this signature. Stored with receipts, so it is part of the stored format.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn field(ty: &str, components: &[Param], indexed: bool, name: &str) -> String {
            let inner: Vec<_> =
                components.iter().map(|p| field(&p.ty, &p.components, false, &p.name)).collect();
            let ty = ty.replacen("tuple", &format!("({})", inner.join(", ")), 1);
            format!("{ty}{} {name}", if indexed { " indexed" } else { "" }).trim_end().to_owned()
        }
        let inputs = self.event.inputs.iter().map(|p| field(&p.ty, &p.components, p.indexed, &p.name));
        let anonymous = if self.event.anonymous { " anonymous" } else { "" };
        write!(f, "{}({}){anonymous}", self.event.name, inputs.collect::<Vec<_>>().join(", "))
    }
}

fn parse(text: &str) -> Result<Signature, String> {
    let text = without_comments(text);
    let mut tokens = Tokens(&text);
    tokens.eat("event");
    let name = tokens.word().ok_or("it must start with the event's name")?.to_owned();
    let inputs = tokens.fields(0)?;
    let anonymous = tokens.eat("anonymous");
    tokens.eat(";");
    if let Some(extra) = tokens.peek() {
        return Err(format!("`{extra}` is not expected after the closing parenthesis"));
    }
    if inputs.iter().filter(|input| input.indexed).count() > 3 + usize::from(anonymous) {
        return Err("at most three fields can be `indexed`, or four if it ends in `anonymous`".into());
    }
    let types = inputs.iter().map(|input| input.resolve().map_err(|error| error.to_string()));
    let (types, event) = (types.collect::<Result<_, _>>()?, Event { name, inputs, anonymous });
    Ok(Signature { types, event, overloads: Vec::new(), neighbours: Vec::new() })
}

/// `text` with a space in place of each of Solidity's comments.
pub(super) fn without_comments(mut text: &str) -> String {
    let mut code = String::new();
    while let Some((before, after)) = text.split_once('/') {
        let (kept, rest) = match (after.strip_prefix('/'), after.strip_prefix('*')) {
            (Some(line), _) => (" ", line.find(['\n', '\r']).map_or("", |end| &line[end..])),
            (_, Some(block)) => (" ", block.split_once("*/").unwrap_or_default().1),
            _ => ("/", after),
        };
        code.extend([before, kept]);
        text = rest;
    }
    code + text
}

/// Words and single marks, with any white space between them.
struct Tokens<'a>(&'a str);

fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '$'
}

impl<'a> Tokens<'a> {
    fn peek(&mut self) -> Option<&'a str> {
        self.0 = self.0.trim_start();
        let word_bytes = self.0.find(|c| !is_word_character(c)).unwrap_or(self.0.len());
        Some(&self.0[..word_bytes.max(self.0.chars().next()?.len_utf8())])
    }

    fn take_if(&mut self, wanted: impl FnOnce(&str) -> bool) -> Option<&'a str> {
        let token = self.peek().filter(|token| wanted(token))?;
        self.0 = &self.0[token.len()..];
        Some(token)
    }

    fn eat(&mut self, wanted: &str) -> bool {
        self.take_if(|token| token == wanted).is_some()
    }

    fn word(&mut self) -> Option<&'a str> {
        self.take_if(|token| token.starts_with(is_word_character))
    }

    fn expect(&mut self, wanted: &str) -> Result<(), String> {
        match self.peek() {
            _ if self.eat(wanted) => Ok(()),
            Some(found) => Err(format!("`{wanted}` is expected where `{found}` stands")),
            None => Err(format!("it ends where `{wanted}` is expected")),
        }
    }

    fn fields(&mut self, depth: usize) -> Result<Vec<EventParam>, String> {
        self.expect("(")?;
        let mut fields = Vec::new();
        while self.peek().is_some_and(|token| token != ")") && (fields.is_empty() || self.eat(",")) {
            fields.push(self.field(depth)?);
        }
        self.expect(")").map(|()| fields)
    }

    fn field(&mut self, mut depth: usize) -> Result<EventParam, String> {
        let too_deep = || format!("its types nest more than {MAX_NESTING} deep");
        let (mut ty, mut components) = ("tuple".to_owned(), Vec::new());
        if self.eat("tuple") || self.peek() == Some("(") {
            if depth >= MAX_NESTING {
                return Err(too_deep());
            }
            let as_param = |p: EventParam| Param {
                ty: p.ty,
                name: p.name,
                components: p.components,
                internal_type: None,
            };
            components = self.fields(depth + 1)?.into_iter().map(as_param).collect();
            if components.is_empty() {
                return Err("a tuple needs at least one field".into());
            }
        } else {
            let word = self.word().ok_or("a field's type is missing")?;
            let known = DynSolType::parse(word).map_err(|_| {
                format!(
                    "`{word}` is not an ABI type (a contract is `address`, an enum `uint8`, a struct `(…)`)"
                )
            })?;
            ty = known.to_string();
            self.eat("payable");
        }
        while self.eat("[") {
            depth += 1;
            if depth > MAX_NESTING {
                return Err(too_deep());
            }
            ty = format!("{ty}[{}]", self.word().unwrap_or_default());
            self.expect("]")?;
        }
        let indexed = self.eat("indexed");
        let name = self.word().unwrap_or_default().to_owned();
        Ok(EventParam { ty, name, indexed, components, internal_type: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_signature_agree() {
        for text in [
            EXAMPLE,
            "event Transfer(address indexed from,address indexed to,uint value);",
            " Transfer (\r\n\taddress payable indexed from ,\u{a0}address indexed to, uint256  value\n) ",
        ] {
            let signature: Signature = text.parse().unwrap();
            assert_eq!(signature.to_string(), EXAMPLE);
            let published = "0xddf252ad1be2c89b69c2b068fc378daa952ba7f163c4a11628f55a4df523b3ef";
            assert_eq!(signature.event.selector().to_string(), published);
        }
    }

    #[test]
    fn tuples_keep_their_names() {
        let signature: Signature = "E(tuple(uint a, (bool, string s)[2] b)[] items, bytes)".parse().unwrap();
        assert_eq!(signature.to_string(), "E((uint256 a, (bool, string s)[2] b)[] items, bytes)");
        assert_eq!(signature.event.signature(), "E((uint256,(bool,string)[2])[],bytes)");
    }

    #[test]
    fn mistakes_are_named() {
        let deep = format!("E({}uint{})", "(".repeat(5000), ")".repeat(5000));
        for (text, cause) in [
            ("", "must start with"),
            ("Transfer", "ends where `(`"),
            ("E(adress a)", "`adress` is not an ABI type"),
            ("E(uint7 a)", "`uint7` is not an ABI type"),
            ("E(uint a", "ends where `)`"),
            ("E(uint a uint b)", "where `uint` stands"),
            ("E(uint a indexed)", "where `indexed` stands"),
            ("E(uint a,)", "type is missing"),
            ("E(() a)", "at least one field"),
            ("E(uint[0] a)", "signature is wrong"),
            ("E(bool indexed, bool indexed, bool indexed, bool indexed)", "at most three"),
            (&deep, "nest more than"),
        ] {
            let error = text.parse::<Signature>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
