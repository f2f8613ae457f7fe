//! JSON pages: what every list route shares. A page is `{ROWS, next_cursor, scanned_height, tip, reorgs}`.

use crate::reply::{Refusal, answer};
use axum::response::Response;
use chrono::{DateTime, SecondsFormat};
use counterfoil_core::{
    Batch, Error, Position,
    json::Json,
    records::{Block, Records},
};
use counterfoil_index::{Fork, Found, Index, Snapshot};
use serde_json::{Value, json};
use std::{borrow::Cow, ops::Range, time::SystemTime};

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

    /// The fields asked for, if not all. Each must be one of those that `known` lists.
    pub fn take_fields(
        &mut self,
        known: impl FnOnce() -> Vec<&'static str>,
    ) -> Result<Option<Vec<String>>, Refusal> {
        let Some((asked, known)) = self.take_list("fields")?.map(|asked| (asked, known())) else {
            return Ok(None);
        };
        match asked.iter().find(|name| !known.contains(&name.as_str())) {
            Some(unknown) => Err(Refusal::invalid(format!(
                "there is no field `{unknown}`; there are {}",
                known.join(", ")
            ))),
            None => Ok(Some(asked)),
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

    /// The first record wanted of `list`. With no bound given, that is the index's own first.
    fn first(&self, list: &List, snapshot: &Snapshot) -> Position {
        let Some(Position { height, index }) = self.cursor else {
            return Position::start_of(self.from_height.unwrap_or(snapshot.heights.start));
        };
        match list.indexes.start + index + 1 {
            next if index != END_OF_BLOCK && list.indexes.contains(&next) => Position { height, index: next },
            _ => Position::start_of(height + 1),
        }
    }
}

/// One of the lists that an index serves.
pub(crate) struct List {
    /// The key of its rows.
    pub key: &'static str,
    /// The record indexes of its rows. A cursor counts from the first.
    pub indexes: Range<u64>,
    pub tells_of_forks: bool,
}

/// Answers with the page of `window` whose rows are what `write_rows` makes of the records that match
/// `filter`. It must put a comma after each row.
pub(crate) async fn page(
    index: &Index,
    filter: &str,
    window: Window,
    list: List,
    write_rows: impl FnOnce(&mut Json, &Records, &Snapshot) -> Result<(), Error> + Send + 'static,
) -> Result<Response, Refusal> {
    let prepared = index.prepare(filter)?;
    let snapshot = match index.snapshot() {
        // With no block yet, the page claims no height at all.
        Err(Error::Unavailable(_)) if index.archive_report().is_none() => {
            let mut json = Json::default();
            write_end(json.raw("{\"").raw(list.key).raw("\":["), &list, &window, window.cursor, None, None);
            return answer("application/json", json.0);
        }
        snapshot => snapshot?,
    };
    let (first, end_height) = (
        window.first(&list, &snapshot),
        window.to_height.map_or(u64::MAX, |last| last + 1).min(snapshot.heights.end),
    );
    let body = snapshot.reading(prepared, first, move |snapshot, prepared| {
        let Found { records, end_height: covered_end } =
            snapshot.find(prepared, first, end_height, window.rows)?;
        let next_cursor = match records.tally(u64::MAX).last {
            Some(last) => Some(Position { index: last.index - list.indexes.start, ..last }),
            // A capped scan claims only what it covered.
            None if covered_end < end_height => {
                Some(Position { height: covered_end - 1, index: END_OF_BLOCK })
            }
            None => window.cursor.filter(|cursor| cursor.height >= snapshot.heights.end),
        };
        let mut json = Json(Vec::with_capacity(256 + records.as_bytes().len() * 4));
        write_rows(json.raw("{\"").raw(list.key).raw("\":["), &records, snapshot)?;
        write_end(&mut json, &list, &window, next_cursor, covered_end.checked_sub(1), Some(snapshot));
        Ok(json.0)
    });
    answer("application/json", body.await?)
}

/// Writes all that follows the rows.
fn write_end(
    json: &mut Json,
    list: &List,
    window: &Window,
    next_cursor: Option<Position>,
    scanned_height: Option<u64>,
    snapshot: Option<&Snapshot>,
) {
    json.close(b']').raw(",\"next_cursor\":").value(&next_cursor.map(|cursor| cursor.to_string()));
    write_tip(json.raw(",\"scanned_height\":").value(&scanned_height).raw(",\"tip\":"), snapshot);
    if list.tells_of_forks {
        let reorgs = |(cursor, snapshot): (Position, &Snapshot)| {
            Vec::from_iter(
                snapshot.forks_at(cursor.height).into_iter().map(|fork| reorg(fork, list, snapshot)),
            )
        };
        json.raw(",\"reorgs\":").value(&window.cursor.zip(snapshot).map(reorgs).unwrap_or_default());
    }
    json.raw("}");
}

fn reorg(Fork { first, last, detected_at_us }: &Fork, list: &List, snapshot: &Snapshot) -> Value {
    let detected_at = DateTime::from_timestamp_micros(*detected_at_us as i64).unwrap_or_default();
    // The same fork must always have the same id, in the shape of a UUID.
    let (time, place) = (format!("{detected_at_us:018x}"), format!("{:012x}", first.height % (1 << 48)));
    let last_index = if last.index < list.indexes.end {
        last.index.saturating_sub(list.indexes.start)
    } else {
        END_OF_BLOCK
    };
    json!({
        "id": format!("{}-{}-4{}-8{}-{place}", &time[..8], &time[8..12], &time[12..15], &time[15..]),
        "detected_at": detected_at.to_rfc3339_opts(SecondsFormat::Micros, true),
        "fork_point_height": first.height,
        "old_index_block_hash": Some(first.hash).filter(|hash| *hash != Default::default()),
        "new_index_block_hash": snapshot.hash_at(first.height).ok().flatten(),
        "orphaned_range": {"from": format!("{}:0", first.height), "to": format!("{}:{last_index}", last.height)},
        "new_canonical_tip": format!("{}:0", first.height),
    })
}

/// A block's time to the millisecond, or null if it has none.
pub(crate) fn time_json(block: &Block<'_>) -> String {
    let time = i64::try_from(block.header.timestamp)
        .ok()
        .filter(|seconds| *seconds > 0)
        .and_then(|seconds| DateTime::from_timestamp(seconds, 0));
    time.map_or("null".into(), |time| format!("\"{}\"", time.to_rfc3339_opts(SecondsFormat::Millis, true)))
}

/// The tip is the index's own newest block, since an empty page claims everything up to it.
pub(crate) fn write_tip<'j>(json: &'j mut Json, snapshot: Option<&Snapshot>) -> &'j mut Json {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let [height, finalized_height, lag_seconds] = snapshot.map_or([None; 3], |snapshot| {
        [
            snapshot.heights.end.checked_sub(1),
            snapshot.head.finalized_height(),
            snapshot.newest_time.map(|time| now.saturating_sub(time)),
        ]
    });
    json.raw("{\"block_height\":")
        .number(height.unwrap_or(0))
        .raw(",\"finalized_height\":")
        .number(finalized_height.unwrap_or(0));
    json.raw(",\"lag_seconds\":").number(lag_seconds.unwrap_or(0)).raw("}")
}
