//! Rows in the binary form of `COPY`.

use super::{Outcome, Work};
use crate::{shared::quoted_list, upkeep::Transact};
use bytes::{BufMut, Bytes};
use counterfoil_core::table::{Chunk, ColumnType, Value, Wide};
use futures::SinkExt;
use std::pin::pin;

/// Rows go out in pieces of this size, so that the server works while the next piece is written.
const PIECE_BYTES: usize = 128 << 10;
/// PostgreSQL counts time from the year 2000.
const EPOCH_SECONDS: i64 = 946_684_800;

/// Copies `chunks`, which are all of one table.
pub(super) async fn insert(work: &Work<'_>, chunks: &[Chunk]) -> Outcome<()> {
    let Some(Chunk { schema, .. }) = chunks.first() else { return Ok(()) };
    let columns = quoted_list(schema.columns.iter().map(|column| &column.name));
    let sql = format!("COPY {} ({columns}) FROM STDIN (FORMAT binary)", work.name(&schema.name));
    let mut copy = pin!(work.tx.copy_in::<_, Bytes>(&sql).await?);
    let (mut piece, mut decimal) = (b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0".to_vec(), String::new());
    for chunk in chunks {
        let views = chunk.views();
        for row in 0..chunk.row_count() {
            piece.put_i16(views.len() as i16);
            for (view, column) in views.iter().zip(&schema.columns) {
                put_value(&mut piece, view.get(row), column.ty, &mut decimal);
            }
            if piece.len() >= PIECE_BYTES {
                copy.send(std::mem::replace(&mut piece, Vec::with_capacity(PIECE_BYTES + 4096)).into())
                    .await?;
            }
        }
    }
    piece.put_i16(-1);
    copy.send(piece.into()).await?;
    copy.finish().await?;
    Ok(())
}

#[inline]
fn put_value(out: &mut Vec<u8>, value: Value<'_>, ty: ColumnType, decimal: &mut String) {
    let mut put = |parts: &[&[u8]]| {
        out.put_i32(parts.iter().map(|part| part.len() as i32).sum());
        parts.iter().for_each(|part| out.extend_from_slice(part));
    };
    match value {
        Value::Null => out.put_i32(-1),
        Value::Bool(value) => put(&[&[value.into()]]),
        Value::Int(value) => put(&[&value.to_be_bytes()]),
        Value::Time(seconds) => put(&[&((seconds - EPOCH_SECONDS) * 1_000_000).to_be_bytes()]),
        // jsonb's binary form is a version and then the text.
        Value::Text(json) if ty == ColumnType::Json => put(&[&[1], json.as_bytes()]),
        Value::Text(text) => put(&[text.as_bytes()]),
        Value::Wide(value) => put_numeric(out, value, decimal),
    }
}

/// A `numeric` is its count of base-10,000 digits, the first one's weight, a sign, a scale, and the digits.
fn put_numeric(out: &mut Vec<u8>, value: Wide, decimal: &mut String) {
    decimal.clear();
    value.write_decimal(decimal);
    let digits = decimal.trim_start_matches('-').as_bytes().rchunks(4).rev();
    out.put_i32(8 + 2 * digits.len() as i32);
    for field in
        [digits.len() as i16, digits.len() as i16 - 1, if value.is_negative() { 0x4000 } else { 0 }, 0]
    {
        out.put_i16(field);
    }
    for digit in digits {
        out.put_i16(digit.iter().fold(0, |sum, character| sum * 10 + i16::from(character - b'0')));
    }
}
