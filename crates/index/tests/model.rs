//! The store against a naive model in memory, through commits, forks, rewinds, merges and reopening.

use counterfoil_core::{
    BlockHash, BlockRef, Catalog, Cursor, Error, Head, Network, Page, Plan, Position, Query, Reader, Result,
    Shutdown, Source, Span, Standing, Term, async_trait,
    records::{Header, Record, Records},
};
use counterfoil_index::{Index, Snapshot, Tuning, feed};
use fastrand::Rng;
use std::collections::BTreeMap;

const START_HEIGHT: u64 = 5;

/// A record's first three bytes are its fields. Values share terms, so that terms collide.
struct Toy;

fn term(field: usize, value: u16) -> Term {
    Term::new(field as u8, &(value / 2).to_le_bytes())
}

/// Any of some alternatives, each of which lists the values allowed in each field, or none for any.
struct Filter(Vec<[Vec<u16>; 3]>);

impl Query for Filter {
    fn plan(&self) -> Plan {
        let group = |(field, values): (usize, &Vec<u16>)| {
            values.iter().map(|value| term(field, *value)).collect::<Vec<_>>()
        };
        self.0
            .iter()
            .map(|fields| fields.iter().enumerate().map(group).filter(|group| !group.is_empty()).collect())
            .collect()
    }

    fn matches(&self, record: Record<'_>) -> bool {
        let allows =
            |(values, byte): (&Vec<u16>, &u8)| values.is_empty() || values.contains(&u16::from(*byte));
        self.0.iter().any(|fields| fields.iter().zip(record.bytes).all(allows))
    }
}

impl Catalog for Toy {
    fn kind(&self) -> &'static str {
        "toy"
    }

    fn scope(&self) -> String {
        "everything".into()
    }

    fn terms(&self, record: Record<'_>, terms: &mut Vec<Term>) {
        terms.extend((0..3).map(|field| term(field, record.bytes[field].into())));
    }

    fn query(&self, filter: &str) -> Result<Box<dyn Query>> {
        Ok(Box::new(Filter(serde_json::from_str(filter).unwrap())))
    }
}

type Event = (Position, Vec<u8>);

#[derive(Clone, Default)]
struct Model {
    /// Each block's hash and events, by height.
    blocks: Vec<(BlockHash, Vec<Event>)>,
    finalized_height: u64,
    cursor: Option<Cursor>,
}

fn value(rng: &mut Rng) -> u8 {
    let bound = [4, 16, 255][rng.usize(..3)];
    rng.u8(..bound)
}

impl Model {
    fn mine(&mut self, blocks: u64, rng: &mut Rng) {
        for _ in 0..blocks {
            let (height, mut index, mut hash) = (self.blocks.len() as u64, 0, BlockHash::default());
            let count = [0, 0, 1, 5, 60][rng.usize(..5)];
            let event = |_| {
                index += rng.u64(1..3);
                (Position { height, index: index - 1 }, (0..rng.usize(3..20)).map(|_| value(rng)).collect())
            };
            let events = (0..count).map(event).collect();
            rng.fill(&mut hash.0);
            self.blocks.push((hash, events));
        }
    }

    fn end_height(&self) -> u64 {
        self.blocks.len() as u64
    }

    fn block(&self, height: u64) -> Option<BlockRef> {
        Some(BlockRef { height, hash: self.blocks.get(height as usize)?.0 })
    }

    fn head(&self) -> Head {
        Head { tip_height: self.end_height() - 1, finalized: self.block(self.finalized_height) }
    }

    fn matching(&self, filter: &Filter, from: Position, end_height: u64) -> Vec<Event> {
        let is_wanted = |(position, bytes): &&Event| {
            *position >= from && position.height < end_height && filter.matches(Record { index: 0, bytes })
        };
        self.blocks.iter().flat_map(|(_, events)| events).filter(is_wanted).cloned().collect()
    }
}

#[async_trait]
impl Source for Model {
    type Batch = Records;

    fn selections(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    fn walks(&self) -> bool {
        true
    }

    async fn network(&self) -> Result<Network> {
        Ok(Network { id: "toy:1".into(), ..Network::default() })
    }

    async fn head(&self) -> Result<Head> {
        Ok(self.head())
    }

    async fn standing(&self, block: BlockRef) -> Result<Standing> {
        Ok(Standing::of(block, self.block(block.height).map(|block| block.hash)))
    }

    fn read(&self, span: Span) -> Box<dyn Reader<Batch = Records>> {
        Box::new(Self { cursor: Some(span.after), ..self.clone() })
    }
}

/// Like a node's logs, a page lacks the headers of final blocks with no events.
#[async_trait]
impl Reader for Model {
    type Batch = Records;

    async fn next(&mut self) -> Result<Page<Records>> {
        let (cursor, mut page) = (self.cursor.unwrap(), Page::<Records>::empty(self.head()));
        if cursor.anchor().is_some_and(|anchor| self.block(anchor.height) != Some(anchor)) {
            return Err(Error::Unanchored);
        }
        let end_height = self.end_height().min(cursor.next_height + 7);
        for height in cursor.next_height..end_height {
            let (hash, events) = &self.blocks[height as usize];
            let is_marked = height > self.finalized_height || height + 1 == end_height;
            page.blocks.extend(self.block(height).filter(|_| is_marked));
            if is_marked || !events.is_empty() {
                page.batch.push_block(
                    &Header { height, hash: *hash, parent_hash: None, timestamp: height },
                    &[height as u8],
                );
                events.iter().for_each(|(position, bytes)| page.batch.push_record(position.index, &[bytes]));
            }
        }
        self.cursor = page.end().or(self.cursor);
        Ok(page)
    }
}

fn random_filter(rng: &mut Rng) -> Filter {
    let mut values = |_| match rng.u8(..20) {
        0..9 => Vec::new(),
        9 => (0..300).map(|_| rng.u16(..3000)).collect(),
        count => (0..=count % 3).map(|_| value(rng).into()).collect(),
    };
    let mut alternatives: Vec<_> = (0..3).map(|_| std::array::from_fn(&mut values)).collect();
    alternatives.truncate(rng.usize(1..=3));
    Filter(alternatives)
}

fn events(records: &Records) -> Vec<Event> {
    let mut events = Vec::new();
    for block in records.blocks() {
        assert_eq!(
            (block.extra, block.header.timestamp),
            (&[block.header.height as u8][..], block.header.height)
        );
        events.extend(block.records().map(|record| {
            (Position { height: block.header.height, index: record.index }, record.bytes.to_vec())
        }));
    }
    events
}

/// Reads by a cursor of height and index, and then by anchored pages through the feed's encoding.
fn check(index: &Index, snapshot: &Snapshot, model: &Model, filter: &Filter, rng: &mut Rng) {
    let prepared = index.prepare(&serde_json::to_string(&filter.0).unwrap()).unwrap();
    let first = Position { height: rng.u64(START_HEIGHT..=snapshot.heights.end), index: rng.u64(..3) };
    let end_height =
        if rng.bool() { snapshot.heights.end } else { rng.u64(first.height..=snapshot.heights.end) };
    let (mut from, mut found_events, most) = (first, Vec::new(), [1, 7, 1000][rng.usize(..3)]);
    while from.height < end_height && found_events.len() < 50 * most {
        let found = snapshot.find(&prepared, from, end_height, most).unwrap();
        assert!(found.records.record_count() <= most && found.end_height <= end_height);
        found_events.extend(events(&found.records));
        let after_last = found_events.last().map(|(last, _)| Position { index: last.index + 1, ..*last });
        let next = after_last.max(Some(Position::start_of(found.end_height))).unwrap();
        assert!(std::mem::replace(&mut from, next) < next, "a read must get somewhere");
    }
    let expected = model.matching(filter, first, end_height);
    assert_eq!(found_events, expected[..expected.partition_point(|(position, _)| *position < from)]);

    let (finalized_only, after) = (rng.u8(..4) == 0, Cursor::starting_at(first.height));
    let (mut span, mut paged) = (
        Span {
            after,
            anchor_is_final: false,
            end_height: Some(end_height - 1),
            finalized_only,
            confirmed_only: false,
        },
        Vec::new(),
    );
    loop {
        let page = feed::decode(feed::encode(&snapshot.page(&prepared, span).unwrap()), &span).unwrap();
        assert!(page.blocks.iter().all(|block| model.block(block.height) == Some(*block)));
        paged.extend(events(&page.batch));
        span.pass(&page);
        if page.end().is_none() {
            break;
        }
    }
    assert_eq!(span.after.next_height, span.limit_exclusive(&snapshot.head).max(first.height));
    assert_eq!(paged, model.matching(filter, Position::start_of(first.height), span.after.next_height));
}

async fn run(rng: &mut Rng) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let open = |rng: &mut Rng| {
        let (segment_bytes, frame_bytes) = (rng.usize(300..6000), rng.usize(100..700));
        Index::with_options(
            "toy",
            folder.path(),
            Toy,
            Tuning {
                segment_bytes,
                frame_bytes,
                page_bytes: rng.usize(100..5000),
                scan_frames: rng.u32(1..40),
            },
            None,
        )
    };
    let (mut index, mut model, mut forks) = (open(rng), Model::default(), Vec::new());
    // The same few filters again and again, so that what is remembered of them is put to the test.
    let filters: Vec<_> = (0..8).map(|_| random_filter(rng)).collect();
    model.mine(START_HEIGHT + 2, rng);
    for _ in 0..60 {
        let (held_end, mut orphan) = (model.end_height(), None);
        match rng.u8(..10) {
            0..3 if index.snapshot().is_ok() && held_end > model.finalized_height + 1 => {
                let height = rng.u64((model.finalized_height + 1).max(START_HEIGHT)..held_end);
                orphan = model.block(height);
                forks.push(height..held_end);
                model.blocks.truncate(height as usize);
                model.mine(held_end - height + rng.u64(..3), rng);
            }
            3 => {
                drop(index);
                index = open(rng);
                index.open(START_HEIGHT).await.unwrap();
            }
            4 if index.snapshot().is_ok() => {
                let height = rng.u64(held_end / 2..held_end);
                let (rewound, snapshot) =
                    (index.rewind(height).await.unwrap().unwrap(), index.snapshot().unwrap());
                let kept = model.matching(
                    &Filter(vec![Default::default()]),
                    Position::start_of(START_HEIGHT),
                    height + 1,
                );
                assert_eq!(
                    (rewound.receipt(), snapshot.record_count()),
                    (kept.last().map(|last| last.0), kept.len() as u64)
                );
                forks.push(snapshot.heights.end..held_end);
            }
            _ => model.mine(rng.u64(..40), rng),
        }
        if rng.bool() {
            model.finalized_height =
                model.finalized_height.max(model.end_height().saturating_sub(rng.u64(1..20)));
        }
        index
            .pipeline(model.clone())
            .start_height(START_HEIGHT)
            .once(true)
            .run(Shutdown::new())
            .await
            .unwrap();

        let snapshot = index.snapshot().unwrap();
        assert_eq!(
            (snapshot.heights.clone(), snapshot.head),
            (START_HEIGHT..model.end_height(), model.head())
        );
        filters.iter().for_each(|filter| check(&index, &snapshot, &model, filter, rng));
        assert!(orphan.is_none_or(|orphan| snapshot.standing(orphan).unwrap() != Standing::Canonical));
        for height in (0..5).map(|_| rng.u64(START_HEIGHT..model.end_height())) {
            let standing = snapshot.standing(model.block(height).unwrap()).unwrap();
            assert!(
                standing == Standing::Canonical
                    || (standing == Standing::Unknown && model.blocks[height as usize].1.is_empty())
            );
            // The index may have gone back further than it had to, to a block that it had marked.
            let told: Vec<_> = snapshot
                .forks_at(height)
                .iter()
                .map(|fork| fork.first.height..fork.last.height + 1)
                .collect();
            assert!(told.iter().all(|told| told.contains(&height)
                && forks.iter().any(|fork| fork.end == told.end && fork.start >= told.start)));
            assert!(
                forks
                    .iter()
                    .filter(|fork| fork.contains(&height))
                    .all(|fork| told.iter().any(|told| told.end == fork.end))
            );
        }
    }
    let count = |name| folder.path().join(name).read_dir().unwrap().count();
    count("segments").saturating_sub(count("directory"))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_store_agrees_with_a_naive_model() {
    let (mut rng, mut merged_runs) = (counterfoil_testkit::seeded(), 0);
    for _ in 0..std::env::var("ROUNDS").map_or(4, |rounds| rounds.parse().unwrap()) {
        merged_runs += run(&mut rng).await;
    }
    assert!(merged_runs > 0, "no run was ever merged");
}

#[tokio::test]
async fn blocks_are_sealed_once_final_though_later_ones_that_came_with_them_are_not() {
    let (folder, tuning) =
        (tempfile::tempdir().unwrap(), Tuning { segment_bytes: 12_000, ..Tuning::default() });
    let index = Index::with_options("toy", folder.path(), Toy, tuning, None);
    let mut model = Model::default();
    // A block with no event takes 89 bytes, so 135 fill a segment.
    for (blocks, finalized_height, segments) in [(200, 0, 0), (201, 150, 1)] {
        model.blocks = (0..blocks).map(|height| (BlockHash([height + 1; 32]), Vec::new())).collect();
        model.finalized_height = finalized_height;
        index.pipeline(model.clone()).once(true).run(Shutdown::new()).await.unwrap();
        assert_eq!(folder.path().join("segments").read_dir().unwrap().count(), segments);
    }
}
