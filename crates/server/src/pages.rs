//! JSON pages: what every list route shares. A page is `{ROWS, next_cursor, scanned_height, tip, reorgs}`.

use crate::reply::{Refusal, answer};
use axum::response::Response;
use chrono::{DateTime, SecondsFormat};
use counterfoil_core::{
    Batch, Position,
    records::{Block, Records},
};
use counterfoil_index::{Fork, Found, Index, Snapshot};
use serde_json::{Value, json};
use std::{borrow::Cow, time::SystemTime};

const DEFAULT_ROWS: usize = 200;
const MOST_ROWS: usize = 1000;
/// As a cursor's index, this means "past everything in the block".
const END_OF_BLOCK: u64 = i32::MAX as u64;
/// JavaScript reads larger numbers wrongly.
const LARGEST_NUMBER: u64 = (1 << 53) - 1;

/// A query string. Each parameter is taken as it is understood, and any that is left is a mistake.
pub(crate) struct Parameters<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl<'a> Parameters<'a> {
    pub fn new(query: Option<&'a str>) -> Self {
        Self(form_urlencoded::parse(query.unwrap_or_default().as_bytes()).collect())
    }

    pub fn take(&mut self, name: &str) -> Result<Option<Cow<'a, str>>, Refusal> {
        let mut values = self.0.extract_if(.., |(key, _)| key == name).map(|(_, value)| value);
        match (values.next(), values.next()) {
            (value, None) => Ok(value),
            _ => Err(Refusal::invalid(format!(
                "`{name}` is given twice. A list has commas between its values"
            ))),
        }
    }

    /// The items of a list with commas between them.
    pub fn take_list(&mut self, name: &str) -> Result<Option<Vec<String>>, Refusal> {
        let Some(text) = self.take(name)? else { return Ok(None) };
        let items: Vec<_> = text.split(',').map(|item| item.trim().to_owned()).collect();
        if items.iter().any(String::is_empty) {
            Err(Refusal::invalid(format!("`{name}` has an empty value")))
        } else {
            Ok(Some(items))
        }
    }

    fn take_number(&mut self, name: &str) -> Result<Option<u64>, Refusal> {
        let parse = |text: Cow<'_, str>| {
            number(&text)
                .ok_or_else(|| Refusal::invalid(format!("`{name}` must be a whole number, such as 17")))
        };
        self.take(name)?.map(parse).transpose()
    }

    /// Which of `known` to show. Those in `always` are shown whatever is asked.
    pub fn take_fields<const N: usize>(
        &mut self,
        known: [&str; N],
        always: &[&str],
    ) -> Result<[bool; N], Refusal> {
        let Some(asked) = self.take_list("fields")? else { return Ok([true; N]) };
        match asked.iter().find(|name| !known.contains(&name.as_str())) {
            Some(unknown) => Err(Refusal::invalid(format!(
                "there is no field `{unknown}`; there are {}",
                known.join(", ")
            ))),
            None => Ok(known.map(|name| always.contains(&name) || asked.iter().any(|asked| asked == name))),
        }
    }

    pub fn finish(self) -> Result<(), Refusal> {
        self.0.first().map_or(Ok(()), |(name, _)| {
            Err(Refusal::invalid(format!("this route has no parameter `{name}`")))
        })
    }
}

fn number(text: &str) -> Option<u64> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit()) && (text == "0" || !text.starts_with('0'));
    text.parse().ok().filter(|number| is_plain && *number <= LARGEST_NUMBER)
}

/// Which rows of a list a request asks for.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    cursor: Option<Position>,
    from_height: Option<u64>,
    to_height: Option<u64>,
    rows: usize,
}

impl Window {
    pub fn take(parameters: &mut Parameters<'_>) -> Result<Self, Refusal> {
        let (from_height, to_height) =
            (parameters.take_number("from_height")?, parameters.take_number("to_height")?);
        let cursor = match (parameters.take("cursor")?, parameters.take("from_cursor")?, from_height) {
            (None, None, _) => None,
            (Some(text), None, None) | (None, Some(text), None) => Some(text).filter(|text| !text.is_empty()),
            _ => return Err(Refusal::invalid("give only one of `cursor`, `from_cursor` and `from_height`")),
        };
        let position = |text: Cow<'_, str>| {
            let position = text.split_once(':').and_then(|(height, index)| {
                Some(Position { height: number(height)?, index: number(index)? })
            });
            position.ok_or_else(|| Refusal::invalid("`cursor` must be HEIGHT:INDEX, such as 17:3"))
        };
        let rows = match parameters.take_number("limit")? {
            Some(0) => return Err(Refusal::invalid("`limit` must be at least 1")),
            rows => rows.map_or(DEFAULT_ROWS, |rows| (rows as usize).min(MOST_ROWS)),
        };
        Ok(Self { cursor: cursor.map(position).transpose()?, from_height, to_height, rows })
    }

    /// The first position wanted. With no bound given, that is the index's own first.
    fn first(&self, snapshot: &Snapshot) -> Position {
        match self.cursor {
            Some(Position { height, index: END_OF_BLOCK }) => Position::start_of(height + 1),
            Some(Position { height, index }) => Position { height, index: index + 1 },
            None => Position::start_of(self.from_height.unwrap_or(snapshot.heights.start)),
        }
    }
}

/// Answers with the page of `window` whose rows, under `key`, are what `write_rows` makes of the records
/// that match `filter`. It must put a comma after each row.
pub(crate) async fn page(
    index: &Index,
    filter: &str,
    window: Window,
    key: &'static str,
    write_rows: impl FnOnce(&mut Json, &Records) + Send + 'static,
) -> Result<Response, Refusal> {
    let (prepared, snapshot) = (index.prepare(filter)?, index.snapshot()?);
    let (first, end_height) = (
        window.first(&snapshot),
        window.to_height.map_or(u64::MAX, |last| last + 1).min(snapshot.heights.end),
    );
    let body = snapshot.reading(prepared, first, move |snapshot, prepared| {
        let Found { records, end_height: covered_end } =
            snapshot.find(prepared, first, end_height, window.rows)?;
        let next_cursor = match records.tally(u64::MAX).last {
            // A capped scan claims only what it covered.
            None if covered_end < end_height => {
                Some(Position { height: covered_end - 1, index: END_OF_BLOCK })
            }
            None => window.cursor.filter(|cursor| cursor.height >= snapshot.heights.end),
            last => last,
        };
        let mut json = Json(Vec::with_capacity(256 + records.as_bytes().len() * 4));
        json.raw("{\"").raw(key).raw("\":[");
        write_rows(&mut json, &records);
        json.close(b']').raw(",\"next_cursor\":");
        match next_cursor {
            Some(cursor) => json.cursor(cursor),
            None => json.raw("null"),
        };
        json.raw(",\"scanned_height\":");
        match covered_end.checked_sub(1) {
            Some(height) => json.number(height),
            None => json.raw("null"),
        };
        json.raw(",\"tip\":").tip(snapshot).raw(",\"reorgs\":[");
        for fork in window.cursor.iter().flat_map(|cursor| snapshot.forks_at(cursor.height)) {
            json.value(&reorg(fork, snapshot)).raw(",");
        }
        json.close(b']').raw("}");
        Ok(json.0)
    });
    answer("application/json", body.await?)
}

fn reorg(Fork { first, last, detected_at_us }: &Fork, snapshot: &Snapshot) -> Value {
    let detected_at = DateTime::from_timestamp_micros(*detected_at_us as i64).unwrap_or_default();
    // The same fork must always have the same id, in the shape of a UUID.
    let (time, place) = (format!("{detected_at_us:018x}"), format!("{:012x}", first.height % (1 << 48)));
    json!({
        "id": format!("{}-{}-4{}-8{}-{place}", &time[..8], &time[8..12], &time[12..15], &time[15..]),
        "detected_at": detected_at.to_rfc3339_opts(SecondsFormat::Micros, true),
        "fork_point_height": first.height,
        "old_index_block_hash": Some(first.hash).filter(|hash| *hash != Default::default()),
        "new_index_block_hash": snapshot.hash_at(first.height).ok().flatten(),
        "orphaned_range": {"from": format!("{}:0", first.height), "to": last.to_string()},
        "new_canonical_tip": format!("{}:0", first.height),
    })
}

/// JSON being written by hand, since rows are the bulk of what a server does.
pub(crate) struct Json(pub Vec<u8>);

impl Json {
    #[inline]
    pub fn raw(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    #[inline]
    pub fn number(&mut self, number: u64) -> &mut Self {
        self.raw(itoa::Buffer::new().format(number))
    }

    #[inline]
    pub fn hex(&mut self, bytes: &[u8]) -> &mut Self {
        let start = self.raw("\"0x").0.len();
        self.0.resize(start + bytes.len() * 2, 0);
        const_hex::encode_to_slice(bytes, &mut self.0[start..]).expect("two digits for each byte");
        self.raw("\"")
    }

    #[inline]
    pub fn cursor(&mut self, position: Position) -> &mut Self {
        self.raw("\"").number(position.height).raw(":").number(position.index).raw("\"")
    }

    pub fn value(&mut self, value: &(impl serde::Serialize + ?Sized)) -> &mut Self {
        serde_json::to_writer(&mut self.0, value).expect("writing to memory");
        self
    }

    /// A block's time, to the millisecond, or null if it is not a time.
    pub fn time(&mut self, block: &Block<'_>) -> &mut Self {
        let time = i64::try_from(block.header.timestamp)
            .ok()
            .and_then(|seconds| DateTime::from_timestamp(seconds, 0));
        self.value(&time.map(|time| time.to_rfc3339_opts(SecondsFormat::Millis, true)))
    }

    /// Ends a list or an object whose members each had a comma after them.
    #[inline]
    pub fn close(&mut self, bracket: u8) -> &mut Self {
        self.0.pop_if(|last| *last == b',');
        self.0.push(bracket);
        self
    }

    /// The index's own newest block, since an empty page claims everything up to it.
    pub fn tip(&mut self, snapshot: &Snapshot) -> &mut Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.raw("{\"block_height\":").number(snapshot.heights.end.saturating_sub(1));
        self.raw(",\"finalized_height\":").number(snapshot.head.finalized_height().unwrap_or(0));
        self.raw(",\"lag_seconds\":")
            .number(snapshot.newest_time.map_or(0, |time| now.saturating_sub(time)))
            .raw("}")
    }
}
