//! A contract's ABI, in whichever form people have it.

use super::{Signature, signature::without_comments};
use counterfoil_core::table::{check_name, hash};
use heck::ToSnakeCase;
use serde_json::Value;

/// How many wrappers may lie around the list of entries.
const MOST_WRAPPERS: usize = 6;

/// The events of an ABI.
#[derive(Clone, Debug)]
pub struct Abi {
    /// Each by its name. One that cannot be used spoils no other.
    events: Vec<(String, Result<Signature, String>)>,
}

impl Abi {
    /// Reads a JSON array, a compiler's artifact, an explorer's reply, or declarations as Solidity has them.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let declarations = if text.starts_with(['[', '{', '"']) {
            let json =
                serde_json::from_str(text).map_err(|error| format!("the ABI is not valid JSON: {error}"))?;
            entries(json)?.iter().flat_map(declarations_of_entry).collect()
        } else {
            Some(declarations(text)).filter(|found| !found.is_empty()).ok_or(
                "the file neither begins as JSON nor declares an `event`. If it holds JSON, remove what comes before that",
            )?
        };
        let event =
            |text: &String| (text.split('(').next().unwrap_or_default().trim().to_owned(), text.parse());
        let mut events: Vec<(_, Result<Signature, _>)> = declarations.iter().map(event).collect();
        // Nothing may depend on the order of the entries.
        let spelling = |event: &Result<Signature, String>| event.as_ref().map(Signature::to_string).ok();
        events.sort_by_cached_key(|(name, event)| (name.clone(), spelling(event)));
        events.dedup_by_key(|(name, event)| (name.clone(), event.as_ref().map(Signature::shape).ok()));
        if events.is_empty() {
            return Err(
                "the ABI has no events. If the contract is a proxy, give its implementation's ABI".into()
            );
        }
        Ok(Self { events })
    }

    /// Each event that can be used, in the order of their names.
    pub fn events(&self) -> impl Iterator<Item = &Signature> {
        self.events.iter().filter_map(|(_, event)| event.as_ref().ok())
    }

    /// A name for the table of `event`. An overload's also has its types, and the places of its indexed fields if
    /// only those tell it from another.
    pub fn table_name(&self, event: &Signature) -> String {
        let mut name = event.name().to_snake_case();
        let namesakes = Vec::from_iter(self.events().filter(|other| other.name().to_snake_case() == name));
        if namesakes.len() > 1 {
            name = format!("{name}_{}", event.event.signature()[event.name().len()..].replace("[]", "s"))
                .to_snake_case();
        }
        if namesakes.iter().filter(|other| other.event.selector() == event.event.selector()).count() > 1 {
            let indexed = event.event.inputs.iter().enumerate().filter(|(_, input)| input.indexed);
            name.extend(["_indexed".into()].into_iter().chain(indexed.map(|(place, _)| format!("_{place}"))));
        }
        if check_name(&name).is_ok() {
            name
        } else {
            format!("e_{name:.44}_{:016x}", hash(event.to_string().as_bytes()))
        }
    }

    /// The event that is meant by a name, or by a signature with or without its names and `indexed` marks.
    pub fn event(&self, wanted: &str) -> Result<Signature, String> {
        let given = wanted.contains('(').then(|| wanted.parse::<Signature>()).transpose()?;
        let name = given.as_ref().map_or(wanted.trim(), Signature::name);
        let is_known = self.events.iter().any(|(known, _)| known == name);
        let named = self
            .events
            .iter()
            .filter(|(known, _)| known == name || !is_known && known.eq_ignore_ascii_case(name));
        let named: Vec<_> = named.map(|(_, event)| event.clone()).collect::<Result<_, _>>()?;
        let mut fitting = named.clone();
        if let Some(given) = &given {
            fitting.retain(|event| event.event.selector() == given.event.selector());
            if fitting.len() > 1 || given.event.inputs.iter().any(|input| input.indexed) {
                fitting.retain(|event| event.shape().1 == given.shape().1);
            }
        }
        let listed =
            |events: &[Signature]| String::from_iter(events.iter().map(|event| format!("\n  {event}")));
        match &fitting[..] {
            [event] => Ok(event.clone().among(self.events())),
            [] if named.is_empty() => {
                let mut names = Vec::from_iter(self.events.iter().map(|(name, _)| name.as_str()));
                names.dedup();
                let cure = if names.contains(&"Upgraded") {
                    ". That is a proxy: give its implementation's ABI"
                } else {
                    ""
                };
                Err(format!("the ABI has no event `{name}`; it has {}{cure}", names.join(", ")))
            }
            [] => {
                Err(format!("no `{name}` in the ABI has those fields. Write one of these:{}", listed(&named)))
            }
            _ => Err(format!(
                "the ABI has several events called `{name}`. Write one of these:{}",
                listed(&fitting)
            )),
        }
    }
}

/// The list of entries inside whatever wraps it.
fn entries(mut json: Value) -> Result<Vec<Value>, String> {
    for _ in 0..MOST_WRAPPERS {
        json = match json {
            // Etherscan's `getsourcecode` lists contracts.
            Value::Array(mut list) if list.first().is_some_and(|first| first.get("ABI").is_some()) => {
                list.swap_remove(0)
            }
            Value::Array(entries) => return Ok(entries),
            Value::String(text) => serde_json::from_str(&text).map_err(|_| {
                format!("where the ABI should be, the file says `{}`", &text[..text.floor_char_boundary(200)])
            })?,
            Value::Object(_) if json["type"] == "event" => return Ok(vec![json]),
            Value::Object(mut keys) => ["abi", "ABI", "result", "output"]
                .iter()
                .find_map(|key| keys.remove(*key))
                .unwrap_or_default(),
            _ => break,
        };
    }
    Err("the file holds no ABI. Give a JSON array, a Hardhat or Foundry artifact, or Etherscan's reply"
        .into())
}

fn declarations_of_entry(entry: &Value) -> Vec<String> {
    fn fields(list: &Value) -> String {
        let field = |field: &Value| {
            let text = |key: &str| field[key].as_str().unwrap_or_default();
            let ty = text("type").replacen("tuple", &fields(&field["components"]), 1);
            format!("{ty}{} {}", if field["indexed"] == true { " indexed" } else { "" }, text("name"))
        };
        format!("({})", Vec::from_iter(list.as_array().into_iter().flatten().map(field)).join(", "))
    }
    match (entry.as_str(), entry["name"].as_str()) {
        (Some(line), _) => declarations(line),
        (_, Some(name)) if entry["type"] == "event" => {
            vec![format!(
                "{name}{}{}",
                fields(&entry["inputs"]),
                if entry["anonymous"] == true { " anonymous" } else { "" }
            )]
        }
        _ => Vec::new(),
    }
}

/// What follows each `event` in some Solidity or human-readable lines, or else each line that is a bare signature.
fn declarations(text: &str) -> Vec<String> {
    let text = without_comments(text);
    let is_keyword = |&(at, word): &(usize, &str)| {
        !text[..at].ends_with(|c: char| c.is_alphanumeric() || c == '_')
            && text[at + word.len()..].starts_with(char::is_whitespace)
    };
    let declaration = |(at, word): (usize, &str)| {
        let (rest, mut depth) = (&text[at + word.len()..], 0);
        let end = rest.find(|c| {
            depth += i64::from(c == '(') - i64::from(c == ')');
            c == ')' && depth == 0 || c == ';'
        });
        let (declaration, after) = rest.split_at(end.map_or(rest.len(), |end| end + 1));
        format!(
            "{declaration}{}",
            if after.trim_start().starts_with("anonymous") { " anonymous" } else { "" }
        )
    };
    let declared = Vec::from_iter(text.match_indices("event").filter(is_keyword).map(declaration));
    let bare = text.lines().filter(|line| declared.is_empty() && line.parse::<Signature>().is_ok());
    let bare =
        Vec::from_iter(bare.filter(|line| !line.trim_start().starts_with("constructor")).map(str::to_owned));
    [declared, bare].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    const TRANSFER: &str = "Transfer(address indexed from, address indexed to, uint256 value)";

    #[test]
    fn every_form_gives_the_same_event() {
        let input =
            |name, ty, indexed| json!({"name": name, "type": ty, "indexed": indexed, "internalType": ty});
        let inputs =
            [input("from", "address", true), input("to", "address", true), input("value", "uint256", false)];
        let abi = json!([{"type": "function", "name": "Transfer"}, {"type": "event", "name": "Transfer", "inputs": inputs}]);
        for text in [
            abi.to_string(),
            json!({"_format": "hh-sol-artifact-1", "abi": abi}).to_string(),
            json!({"status": "1", "message": "OK", "result": abi.to_string()}).to_string(),
            json!({"status": "1", "result": [{"SourceCode": "", "ABI": abi.to_string()}]}).to_string(),
            json!(["function transfer(address to, uint value)", format!("event {TRANSFER}")]).to_string(),
            format!("{TRANSFER}\r\n"),
            "interface I {\n/// This event (and no other)\n  event Transfer(\n address indexed from, // who\n address indexed to, /* whom */ uint value\n);\n function prevent () external;}".into(),
        ] {
            assert_eq!(Abi::parse(&text).unwrap().event("Transfer").unwrap().to_string(), TRANSFER, "{text}");
        }
    }

    #[test]
    fn what_is_no_abi_says_why() {
        let unverified = r#"{"status":"0","message":"NOTOK","result":"Contract source code not verified"}"#;
        for (text, cause) in [
            (unverified, "not verified"),
            ("[]", "no events"),
            ("{}", "holds no ABI"),
            ("[{", "not valid JSON"),
        ] {
            assert!(Abi::parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
